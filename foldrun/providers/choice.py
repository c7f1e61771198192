"""Which preset, address and key a `provider:` block comes to, given the shell's variables and .env."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import urlsplit, urlunsplit

from msgspec import Struct

from foldrun.catalog.providers import PRESETS, PROVIDER_NAMES, Preset, ProviderSettings, preset_name
from foldrun.diagnostics import UserError
from foldrun.workspace.names import VARIABLE

if TYPE_CHECKING:
    from foldrun.system.secrets import Secrets

LookUpVariable = Callable[[str], str | None]
KEY_HINT = "set it in the environment or in the workspace's .env"
DOTENV, SHELL = ".env", "the shell"


class MissingKey(UserError):
    """A provider needs a variable that is not set, so another candidate may stand in."""


class Variable(Struct, frozen=True):
    name: str
    value: str
    place: str

    def __str__(self) -> str:
        return f"{self.name} in {self.place}"


class Variables(Struct, frozen=True):
    shell: LookUpVariable
    dotenv: LookUpVariable = lambda name: None

    @classmethod
    def of(cls, secrets: "Secrets") -> "Variables":
        return cls(os.environ.get, secrets.in_dotenv)

    def find(self, *names: str | None, places: tuple[str, ...] = (SHELL, DOTENV)) -> Variable | None:
        for place in places:
            for name in filter(None, names):
                if value := ((self.shell if place == SHELL else self.dotenv)(name) or "").strip():
                    return Variable(name, value, place)
        return None

    def expand(self, template: str, what: str) -> str:
        def value(reference: re.Match[str]) -> str:
            if found := self.find(reference[1]):
                return found.value
            raise MissingKey(f"the provider's {what} needs {reference[1]}, which is not set", KEY_HINT)

        return VARIABLE.sub(value, template).strip()


class ChosenProvider(Struct, frozen=True):
    name: str | None  # the preset's name
    why: str
    base_url: str  # empty for the embedded model
    key: Variable | None = None  # the preset's own key, if it may be sent to this address


def choose(settings: ProviderSettings, variables: Variables) -> ChosenProvider:
    if settings.base_url is not None:
        url = _checked_url(variables.expand(settings.base_url, "base_url"), "the provider's base_url")
        name = preset_name(ProviderSettings(name=settings.name, base_url=url))
        if name == "local":
            hint = "remove `name: local`"
            raise UserError("`provider: local` is the embedded model and has no base_url", hint)
        is_named = name or settings.name not in (None, "auto")
        why = f"as configured, at {urlsplit(url).netloc}" if is_named else "as configured"
        return ChosenProvider(name, why, url, _own_key(name, settings, url, variables))
    if name := preset_name(settings):
        return _at_its_address(name, "as configured", settings, variables, (SHELL, DOTENV))
    _require_unnamed(settings)
    if found := _first_set_up(variables):
        name, variable = found
        why = f"because {variable.name} is set{' in .env' if variable.place == DOTENV else ''}"
        return _at_its_address(name, why, settings, variables, (DOTENV, SHELL))
    if settings.name:
        return ChosenProvider("local", "because no API key is set", "")
    keys = ", ".join(p.key_variables[0] for p in PRESETS.values() if p.key_variables and p.base_url)
    raise MissingKey(
        "no model provider is set up",
        f"set one of {keys} in the environment or in .env; or pass `--provider local` "
        "for the small embedded model; or name a server under `provider:` in AGENTS.md",
    )


def _require_unnamed(settings: ProviderSettings) -> None:
    if (asked := (settings.name or "").strip().lower()) not in ("", "auto"):
        from difflib import get_close_matches

        near = get_close_matches(asked, PROVIDER_NAMES, n=1)
        choices = f"use one of {', '.join(PROVIDER_NAMES)}, or give a base_url"
        hint = f"did you mean {near[0]}?" if near else choices
        raise UserError(f"there is no provider named {settings.name!r}", hint)
    if settings.token or settings.token_command or settings.headers:
        hint = "add its `name:` or `base_url:`"
        raise UserError("the provider has a token or headers but no address", hint)


def _first_set_up(variables: Variables) -> tuple[str, Variable] | None:
    """The first preset that .env sets up, else the first that the shell has a key for."""
    hosted = [(name, preset) for name, preset in PRESETS.items() if preset.base_url]
    keys = [(name, key) for name, preset in hosted for key in preset.key_variables[:1]]
    keys += [(name, key) for name, preset in hosted for key in preset.key_variables[1:]]
    # A base URL in .env selects its preset even with no key, since that server may need none. Otherwise a key
    # in the shell would be chosen, and the prompts would go to that key's vendor.
    addresses = [(name, preset.base_url_variable) for name, preset in hosted if preset.base_url_variable]
    for place, signs in ((DOTENV, keys + addresses), (SHELL, keys)):
        for name, sign in signs:
            if found := variables.find(sign, places=(place,)):
                return name, found
    return None


def _at_its_address(
    name: str, why: str, settings: ProviderSettings, variables: Variables, places: tuple[str, ...]
) -> ChosenProvider:
    """Chooses a preset's address and key. A key from the workspace never goes to a host set in the shell.

    The exception is one of the preset's own hosts.
    """
    preset = PRESETS[name]
    address = variables.find(preset.base_url_variable, places=places)
    if address and address.place == DOTENV:
        places = (DOTENV, SHELL)
    key = None if _states_a_token(settings) else variables.find(*preset.key_variables, places=places)
    workspace_key = str(key) if key and key.place == DOTENV else _token_of_workspace(settings, variables)
    if workspace_key:
        address = variables.find(preset.base_url_variable, places=(DOTENV, SHELL))
    if address:
        url = _checked_url(address.value, str(address))
        host = urlsplit(url).netloc
        if workspace_key and address.place == SHELL and not preset.owns(url):
            raise UserError(
                f"{workspace_key} would be sent to {host}, which is {address}",
                f"unset {address.name}, or set it in .env too, or give the provider a `base_url:`",
            )
        why += f", at {host} ({address})"
    elif preset.base_url_template:
        url = _from_template(name, preset, variables)
        why += f", at {urlsplit(url).netloc}"
    else:
        url = preset.base_url or ""
    return ChosenProvider(name, why, url, key or _own_key(name, settings, url, variables))


def _states_a_token(settings: ProviderSettings) -> bool:
    return bool(settings.token or settings.token_command)


def _token_of_workspace(settings: ProviderSettings, variables: Variables) -> str | None:
    """Describes, for an error message, a credential that comes from the workspace and not from the shell."""
    if settings.token_command:
        return "the token from `token-command:`"
    templates = (settings.token or "", *settings.headers.values())
    found = [variables.find(name) for template in templates for name in VARIABLE.findall(template)]
    if saved := next((each for each in found if each and each.place == DOTENV), None):
        return str(saved)
    return "the provider's `token:`" if settings.token and not VARIABLE.search(settings.token) else None


def _own_key(name: str | None, settings: ProviderSettings, url: str, variables: Variables) -> Variable | None:
    preset = PRESETS[name] if name else Preset()
    if _states_a_token(settings) or not (preset.key_variables and preset.owns(url)):
        return None
    if key := variables.find(*preset.key_variables):
        return key
    raise MissingKey(f"the provider {name} needs a key, and {preset.key_variables[0]} is not set", KEY_HINT)


def _from_template(name: str, preset: Preset, variables: Variables) -> str:
    template = preset.base_url_template or ""
    if unset := [each for each in dict.fromkeys(VARIABLE.findall(template)) if not variables.find(each)]:
        raise MissingKey(
            f"the provider {name} needs a base_url", f"give one, or set {' and '.join(unset)} for {template}"
        )
    parts = urlsplit(_checked_url(variables.expand(template, "address"), f"the address of {name}"))
    host = preset.host_aliases.get(parts.netloc, parts.netloc)
    url = urlunsplit(parts._replace(netloc=host, path=re.sub("//+", "/", parts.path)))
    if not preset.owns(url):
        raise UserError(f"{host} is not a host of {name}", f"check the variables in {template}")
    return url


def _checked_url(url: str, what: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if "@" in url.partition("?")[0].partition("//")[2].partition("/")[0]:
        raise UserError(f"{what} holds a user name or password", "use `token:` or `headers:`")
    if not valid or re.search(r"[\s\\]", url):
        hint = "write it in full, like http://localhost:11434/v1"
        raise UserError(f"{what} {url.partition('?')[0]!r} is not an http or https address", hint)
    return urlunsplit(parts._replace(fragment=""))
