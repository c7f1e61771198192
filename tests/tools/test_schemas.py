import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from foldrun.messages import ToolSpec
from foldrun.tools.base import Tool
from foldrun.tools.schemas import for_providers, lenient, repaired
from foldrun.workspace.schemas import schema_errors
from support.model import call

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def offered(schema):
    return for_providers(Tool(spec=ToolSpec("look", "", schema), run=None)).spec


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"items": [TEXT], "additionalItems": False}, {"prefixItems": [TEXT], "items": False}),
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"minimum": 1, "exclusiveMinimum": True}, {"exclusiveMinimum": 1}),
        ({"properties": {"a": {"required": True}}}, {"properties": {"a": {}}, "required": ["a"]}),
        ({"type": "STRING", "nullable": True}, {"type": ["string", "null"]}),
        ({"type": "any", "$ref": "#/nowhere", "minLength": "3"}, {}),
        ({"pattern": "(?<y>a)"}, {"description": "Must match /(?<y>a)/."}),
        ({"properties": {"pattern": TEXT, "id": TEXT}}, {"properties": {"pattern": TEXT, "id": TEXT}}),
    ],
)
def test_older_dialects(old, new):
    assert repaired(old) == new


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("pattern", ["[[:alpha:]]", "[_[:digit:]]", "[a-z&&[^x]]", "[a-z~~x]"])
def test_a_set_that_python_misreads_is_not_checked(pattern):
    re.compile(pattern)  # Python warns of it only the first time
    assert repaired({"pattern": pattern}) == {"description": f"Must match /{pattern}/."}


@pytest.mark.parametrize("pattern", ["^--[a-z]+$", r"\[[0-9]+\]", "[a-z]||x", r"[\[\]-]", "[^[]"])
def test_an_ordinary_pattern_is_kept(pattern):
    assert repaired({"pattern": pattern}) == {"pattern": pattern}


def test_a_union_at_the_top_becomes_one_object():
    by_id = {"properties": {"kind": {"const": "id"}, "id": NUMBER}, "required": ["kind", "id"]}
    by_url = {"properties": {"kind": {"const": "url"}, "url": TEXT}, "required": ["kind", "url"]}
    spec = offered({"type": "object", "oneOf": [{"$ref": "#/$defs/id"}, by_url], "$defs": {"id": by_id}})
    kind = {"anyOf": [{"const": "id"}, {"const": "url"}]}
    assert spec.parameters["properties"] == {"kind": kind, "id": NUMBER, "url": TEXT}
    assert (spec.parameters["required"], spec.description) == (["kind"], "Give one of: id; url.")


KEYWORDS = "type items properties required oneOf allOf not pattern patternProperties $ref $defs enum minimum "
KEYWORDS += "exclusiveMinimum additionalProperties nullable $top"
JUNK = st.recursive(
    st.sampled_from([None, True, False, -1, "array", "$top", r"\p{L}", "#/$defs/type", "#/nullable"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner),
    max_leaves=12,
)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), JUNK, max_size=5), JUNK)
def test_any_schema_becomes_one_that_providers_take(schema, value):
    schema = repaired(schema)
    parameters = offered(schema).parameters
    Draft202012Validator.check_schema(parameters)
    assert not parameters.keys() & {"oneOf", "anyOf", "allOf", "not", "enum"}
    assert not any("$" in name for name in parameters.get("properties", ()))
    assert len(schema_errors(lenient(schema), value)) <= 10


def test_names_in_other_scripts_stay_distinct(project, model):
    names = ["法务", "财务", "人事"]
    for name in names:
        project.script(name, f"print({name!r})")
        project.agent(name)
    project.agent("worker", f"tools: [{', '.join(names)}]\nagents: [{', '.join(names)}]")
    tools = ["__", "_____", "______2", "consult____2", "consult____3", "consult___"]
    for name in names:
        model.on(name, f"{name} says yes")
    model.on("worker", *(call(t, question="Well?") if "consult" in t else call(t) for t in tools), "done")
    project.drive("run", "worker")
    told = [m["content"].strip() for m in model.requests[-1].body["messages"] if m["role"] == "tool"]
    assert told == [*names, *(f"{name} says yes" for name in names)]
