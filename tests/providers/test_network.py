import shutil
import ssl
import subprocess

import pytest

from foldrun.providers.errors import ProviderError
from foldrun.providers.transport import proxy_for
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


@pytest.mark.parametrize(
    ("listed", "direct"),
    [
        ("*", True),
        ("localhost, *", True),
        ("127.0.0.1:{port}", True),
        ("127.0.0.0/8", True),
        ("127.0.0.1:1", False),
    ],
)
def test_no_proxy_takes_a_star_and_a_port(model, monkeypatch, listed, direct):
    with Model() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", listed.format(port=model.url.rpartition(":")[2]))
        Client(model.url).ask()
        assert (bool(model.requests), bool(proxy.requests)) == (direct, not direct)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
@pytest.mark.parametrize("is_authority", ["FALSE", "TRUE"])
def test_a_certificate_is_trusted_only_once_it_is_named(tmp_path, monkeypatch, variable, is_authority):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test "
        f"-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:{is_authority} "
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
        trusted = shutil.copy(tmp_path / "cert.pem", tmp_path / "trusted.pem")
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)  # another one
        with pytest.raises(ProviderError, match="SSL_CERT_FILE"):
            Client(model.url).ask()
        assert len(model.requests) == 1
        monkeypatch.setenv("CURL_CA_BUNDLE", str(trusted))  # each source of trust adds to the others
        assert Client(model.url).ask().stop == "done"
        monkeypatch.delenv("CURL_CA_BUNDLE")
        monkeypatch.setenv(variable, str(tmp_path / "missing.pem"))
        with pytest.raises(ProviderError, match=f"the certificates in {variable} cannot be read"):
            Client(model.url).ask()


def test_the_proxy_in_the_systems_settings_is_used_where_no_variable_names_one(monkeypatch):
    monkeypatch.setattr("urllib.request.getproxies", lambda: {"https": "http://proxy.test:8080"})
    monkeypatch.setattr("urllib.request.proxy_bypass", lambda host: host == "inside.test")
    monkeypatch.setattr("sys.platform", "darwin")
    assert proxy_for("https://model.test/v1") == "http://proxy.test:8080"
    assert proxy_for("https://inside.test/v1") == ""
