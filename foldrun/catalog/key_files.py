"""The names under which people keep keys, as glob patterns in lower case."""

KEY_FILES = (
    *(".env", ".env.*", ".env~", ".env-*", ".env_*", "*.env", ".envrc", ".envrc.*", ".dev.vars"),
    *(".env *", "*.env#", "*.env.*#", "*.env~", "*.env.bak", "env.bak"),  # copies, and editors' backups
    *(".secrets", "secrets.toml", "client_secret*.json", ".dockercfg"),
    *(".npmrc", ".pypirc", ".netrc", "_netrc", ".pgpass", ".git-credentials", "credentials.json"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.p12", "*.pfx", "*.ppk"),
)
KEY_PATHS = (".docker/config.json",)  # the name alone is too common, and the folder may hold Dockerfiles
KEY_FOLDERS = (".aws", ".azure", ".gnupg", ".kube", ".ssh")
TEMPLATES = ("*.example", "*.sample", "*.template", "example.env", "sample.env", "template.env")
TOKEN_FILES = ("*token.json", "token_*.json")  # these count only if they hold a token
# Files with these names may hold a private key, but may also be certificates, public keys or slides. Their
# content decides whether they count as key files.
POSSIBLE_KEYS = (
    "*.pem",
    "*.p8",
    "*.asc",
    "*key",
    "*key.json",
    "id_*",
    "*_rsa",
    "*_ed25519",
    "*account*.json",
    *TOKEN_FILES,
)
