import shutil
import ssl
import subprocess

import pytest

from foldrun.providers.errors import ProviderError
from support.client import Client
from support.model import Model


def test_proxy_variables_are_obeyed(model, monkeypatch):
    with Model() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        Client(model.url).ask()
        assert [seen.path for seen in proxy.requests] == [f"{model.url}/v1/chat/completions"]
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        Client(model.url).ask()
        assert (len(proxy.requests), len(model.requests)) == (1, 1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_certificate_is_trusted_only_once_it_is_named(tmp_path, monkeypatch, variable):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE "
        "-addext extendedKeyUsage=serverAuth -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with Model(tls=context) as model:
        with pytest.raises(ProviderError, match="SSL_CERT_FILE"):
            Client(model.url).ask()
        assert not model.requests
        monkeypatch.setenv(variable, str(tmp_path / "cert.pem"))
        assert Client(model.url).ask().stop == "done"
