"""OAuth for remote MCP servers. The SDK runs the flow, and stores and refreshes the tokens."""

import httpx2
from mcp.client.oauth import (
    Challenge,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    PreRegistrationRequiredError,
    UserAuth,
    authorize_in_browser,
)

from foldrun.diagnostics import UserError
from foldrun.system.paths import logins_folder
from foldrun.system.secrets import Secrets
from foldrun.tools.mcp import expanded, has_own_credentials, server_headers
from foldrun.workspace.plan import McpTool


def login_hint(tool: McpTool) -> str:
    return f"run `foldrun login {tool.name}`"


async def stored_login(tool: McpTool, secrets: Secrets) -> UserAuth | None:
    """The stored login that authorises the tool's requests, or None. It never opens a browser."""
    if has_own_credentials(tool) or not logins_folder().is_dir():
        return None
    auth = _auth(tool, secrets)
    return auth if await auth.get_tokens() else None


async def login_headers(tool: McpTool, secrets: Secrets) -> dict[str, str]:
    """The header with a fresh token, for a coding CLI that connects to the server by itself."""
    try:
        if not (auth := await stored_login(tool, secrets)):
            return {}
        secrets.protect(token := await auth.get_access_token())
    except OAuthError as error:
        raise UserError(f"the login to {tool.name} cannot be used: {error}", login_hint(tool)) from error
    return {"Authorization": f"Bearer {token}"}


async def log_in(tool: McpTool, secrets: Secrets) -> None:
    """Has the user grant access in a browser, and stores the tokens. Earlier ones stay if that fails."""
    try:
        await authorize_in_browser(_auth(tool, secrets), await _challenge(tool, secrets))
    except PreRegistrationRequiredError as error:
        raise UserError(
            f"{error.issuer} does not let a new program register itself",
            f"make a token there, and add `Authorization: Bearer ${{NAME}}` to headers: in {tool.span.path}",
        ) from error
    except OAuthError as error:
        cause = "; ".join(filter(None, [str(error), error.description]))
        raise UserError(secrets.mask(f"cannot log in to {tool.name}: {cause}")) from error


async def log_out(tool: McpTool, secrets: Secrets) -> bool:
    """Deletes the tokens, and asks the server to revoke them. False if there were none."""
    if auth := await stored_login(tool, secrets):
        await auth.delete_tokens()
    return auth is not None


def _auth(tool: McpTool, secrets: Secrets) -> UserAuth:
    app = OAuthApp("foldrun", store=FileOAuthStore(logins_folder(), encryption_key=None))
    return app.auth(expanded(tool.url or "", secrets), user_id="local")


async def _challenge(tool: McpTool, secrets: Secrets) -> Challenge | None:
    """The server's answer to a request with no login, which may name its scopes and metadata URL."""
    url = expanded(tool.url or "", secrets)
    headers = server_headers(tool, secrets) | {"accept": "application/json, text/event-stream"}
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    try:
        async with (
            httpx2.AsyncClient(headers=headers, timeout=30) as http,
            http.stream("POST", url, json=ping) as response,
        ):
            return Challenge.from_response(response, url)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        cause = str(error) or type(error).__name__
        raise UserError(secrets.mask(f"cannot reach {tool.url}: {cause}")) from error
