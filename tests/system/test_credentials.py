import pytest

from foldrun.journal.recording import load
from foldrun.system.secrets import MASK, Secrets
from support.model import call
from support.shell import needs_sandbox, sh
from support.step_envs import put, step_env_in

SECRET = "dummy0123456789abcdef"
PRIVATE_KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{SECRET}\n"
KEYS = [
    ".envrc",
    ".env~",
    "a/Prod.env",
    ".npmrc",
    ".aws/sso/cache/x",
    "id_ed25519",
    "id_work",
    "tls.pem",
    "deploy_key",
    ".env copy",
    "#.env#",
    ".streamlit/secrets.toml",
    ".docker/config.json",
]


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("DB_PASSWORD=hunter2", "hunter2"),
        ("DSN='host=db user=app password=Winter27'", "Winter27"),
        ("DSN=\"host=db password='two words'\"", "two words"),
        ("ODBC=Server=db;Uid=app;Pwd={Win;ter27};", "Win;ter27"),
        ('LOGIN={"user": "app", "password": "Winter27"}', "Winter27"),
        ("CREDS=Vole-dell-14", "Vole-dell-14"),
        ("DB_PASSWORT=Igel-wald-77", "Igel-wald-77"),
        (f"SESSION_ID={'9f8a' * 8}", "9f8a" * 8),
        ("STRIPE=sk_live_" + "abcdefghijklmnop", "sk_live_" + "abcdefghijklmnop"),
        ("# OLD_TOKEN=Weasel-crag-66  # until May", "Weasel-crag-66"),
        ("#export DB_PASSWORD='two words'", "two words"),
        ("API_KEY=the-first\nAPI_KEY=the-second", "the-first"),
        ("PIN_CODE=998123", "998123"),
        ("apikey='open sesame'", "open sesame"),
        (f"CRM={SECRET}", SECRET),
        ("DATABASE_URL=postgres://app:p%40ssw0rd@db/app", "p@ssw0rd"),
        (f"ALERTS=https://example.com/hooks/{SECRET}", SECRET),
        ("FEED=https://example.com/?api_key=abcdefgh", "abcdefgh"),
        (f"HEADER_AUTH='Bearer {SECRET}'", SECRET),
    ],
)
def test_a_secret_of_dotenv_is_masked_though_nothing_declares_it(tmp_path, line, secret):
    put(tmp_path, ".env", line)
    assert Secrets(tmp_path).mask(f"it is {secret}.") == f"it is {MASK}."


def test_ordinary_values_are_not_masked(tmp_path):
    text = (
        "DEBUG=true\nUSE_AUTH=false\nPORT=8080\nMAX_TOKENS=4096\nAUTHOR=Jane\nKEYWORDS=rain,snow\n"
        "STAGE=production\nLLM=claude-haiku-4-5-20251001\nSITE=https://example.com/v1\nSORT_KEY=amount\n"
        f"SHEET_ID={SECRET}\nPOSTGRES_PASSWORD=postgres\nTOKEN_FILE=/etc/token\nFIRM='Acme Corporation'\n"
        "KEY_ACCOUNTS=Acme\nMAX_TOKEN_COUNT=5000\n"
        "SESSION_ID=morning\n# API key: create one first\n# VERBOSE=always\nLOCALE=sk-SK\nCREDS_FILE=a.json\n"
    )
    put(tmp_path, ".env", text)
    assert Secrets(tmp_path).mask(text) == text


@pytest.mark.parametrize(
    ("name", "value"), [("GROQ_API_KEY", SECRET), ("https_proxy", f"me:{SECRET}@127.0.0.1:1")]
)
def test_an_unused_key_and_a_proxys_password_are_masked(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert Secrets(tmp_path).mask(SECRET) == MASK


@pytest.fixture
def keys(project):
    for name in KEYS:
        project.write(name, PRIVATE_KEY)
    project.write("state/token.json", f'{{"refresh_token":\n"{SECRET}"}}')
    for name in (".env.example", "ca.pem", "id_work.pub", ".docker/Dockerfile", "config.json", "token.json"):
        project.write(name, "dummy, public\n")


def test_the_file_tools_do_not_reach_key_files(project, model, keys):
    project.agent("writer", "tools: [read]")
    reads = [call("Read", file_path=f"workspace/{name}") for name in (*KEYS, "state/token.json")]
    model.on("writer", *reads, call("Grep", pattern="dummy", path="workspace", output_mode="content"), "done")
    project.run("1. [[writer]]\n")
    assert SECRET not in model.requests[-1].conversation
    assert model.requests[-1].conversation.count("dummy, public") == 6


@needs_sandbox
def test_a_confined_command_does_not_reach_key_files(project, keys):
    found = sh(step_env_in(project.root), f"grep -rhE '^\"?dummy' {project.root}").stdout
    assert found == "dummy, public\n" * 6


def test_a_recordings_outputs_are_masked(project):
    project.write(".env", f"CRM_TOKEN={SECRET}")
    script = "printf '\\377%s' $CRM_TOKEN > outputs/raw; echo $CRM_TOKEN > outputs/log"
    project.write("tools/t.md", f"---\ndescription: Logs.\nsecrets: [CRM_TOKEN]\n---\n```sh\n{script}\n```\n")
    project.run("1. [[tool:t]]\n", "--record", "run.json")
    outputs = load(project.root / "run.json").outputs
    assert outputs == {"raw": b"\xff" + MASK.encode(), "log": f"{MASK}\n".encode()}


@pytest.mark.parametrize(
    ("name", "text", "secret"),
    [
        (".npmrc", "//example.com/:_authToken=dummy-abc123\n", "dummy-abc123"),
        (".envrc", "export DB_PASSWORD='open sesame'\nexport API_KEY=$OTHER\n", "open sesame"),
        ("credentials.json", '{"web": {"client_secret": "Winter27"}}', "Winter27"),
        ("id_rsa", f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET * 3}\n", SECRET * 3),
    ],
)
def test_the_secrets_of_a_key_file_are_masked(tmp_path, name, text, secret):
    put(tmp_path, name, text)
    assert Secrets(tmp_path).mask(text) == text.replace(secret, MASK)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".netrc", "machine example.com\n  login ann\n  password plum-jam\n"),
        (".pgpass", "db.example.com:5432:shop:ann:plum-jam\n"),
        (".git-credentials", "https://ann:plum-jam@example.com\n"),
    ],
)
def test_the_password_of_a_login_file_is_masked(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert Secrets(tmp_path).mask("ann has plum-jam") == "ann has [masked secret]"
