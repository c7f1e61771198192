import pytest

from foldrun.diagnostics import UserError
from foldrun.workspace.schemas import bind_inputs, schema_errors, schema_fault


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "integer"}, "007", 7),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "boolean"}, "Yes", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": ["integer", "null"]}, "null", None),
    ],
)
def test_text_is_typed_by_its_schema(schema, text, value):
    assert bind_inputs({"max_n": schema}, {"max-n": text}) == {"max_n": value}


@pytest.mark.parametrize(
    ("given", "typed", "message"),
    [
        ({}, False, "missing input: words"),
        ({"words": "many"}, False, "input words: 'many' is not of type"),
        ({"words": "NaN"}, False, "input words"),
        ({"words": "0"}, False, "minimum"),
        ({"words": "3"}, True, "input words"),
        ({"wrods": "3"}, False, "did you mean words"),
    ],
)
def test_a_bad_input_is_named(given, typed, message):
    with pytest.raises(UserError, match=message):
        bind_inputs({"words": {"type": "number", "minimum": 1}}, given, typed=typed)


def test_defaults_and_files(space, monkeypatch):
    space.flow("---\ninputs:\n  doc: {type: file}\n  v: {type: string, default: 1.10}\n---\n1. [[writer]]\n")
    declared = space.plan().flow.inputs
    monkeypatch.chdir(space.root)
    assert bind_inputs(declared, {"doc": "flows/main.md"}) == {
        "doc": str(space.root / "flows/main.md"),
        "v": "1.10",
    }
    with pytest.raises(UserError, match="no file 'flows'"):
        bind_inputs(declared, {"doc": "flows"})


def test_schema_errors_are_short_and_placed():
    schema = {"properties": {"leads": {"items": {"type": "integer"}}}}
    errors = schema_errors(schema, {"leads": [1, *["x" * 9999] * 50]})
    assert len(errors) == 10
    assert errors[0].startswith("$.leads[1]: ")
    assert len(errors[0]) < 300


def test_a_remote_reference_is_not_fetched():
    assert "outside the schema" in schema_errors({"$ref": "http://127.0.0.1:1/s"}, 1)[0]


def test_a_boolean_is_not_an_integer():
    assert schema_errors({"type": "integer"}, True) == ["$: True is not of type 'integer'"]
    assert schema_errors({"type": "integer"}, 1) == []


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2028-02-29", ["2027-02-29", "20270131", "2027-01-31\n", "31/01/2027"]),
        ("time", "00:00:00.5-05:00", ["24:00:00Z", "09:30:00", "09:30Z"]),
        ("date-time", "2027-01-31T09:30:00Z", ["2027-01-31", "2027-01-32T09:30:00Z", "2027-01-31T09:30:00"]),
        ("duration", "PT1.5H", ["P", "P1DT", "3 days"]),
        (
            "email",
            "zoë.o'neil+x@bücher.example",
            ["@", "a@b", "Al <a@b.example>", "a@b.example, c@d.example"],
        ),
        ("hostname", "a-b.example", ["-a.example", "a..example", "https://a.example"]),
        ("uri", "mailto:a@b.example", ["b.example/a", "https://", "https://b.example/a b", "http://[x"]),
        ("ipv4", "192.0.2.1", ["192.0.2.256", "1"]),
        ("ipv6", "2001:db8::1", ["2001:::1"]),
        ("uuid", "123E4567-e89b-12d3-a456-426614174000", ["123e4567e89b12d3a456426614174000"]),
    ],
)
def test_formats(name, good, bad):
    schema = {"items": {"format": name}}
    assert schema_errors(schema, [good, None, 3]) == []
    errors = schema_errors(schema, bad)
    assert len(errors) == len(bad)
    assert schema_errors(schema, [errors[0].rpartition(" ")[2]]) == []  # the example that it gives
    assert schema_errors(schema, bad, formats=False) == []


def test_javascript_patterns_and_formats_hold_below_a_reference_to_the_root():
    name = {"pattern": r"^(?<first>\p{L}+)$", "format": "surname"}
    properties = {"name": name, "born": {"format": "date"}, "child": {"$ref": "#"}}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": properties}
    assert schema_fault(schema) is None
    assert schema_errors(schema, {"child": {"name": "Zoë"}}) == []
    assert len(schema_errors(schema, {"child": {"name": "R2", "born": "May"}})) == 2


@pytest.mark.parametrize("schema", [{"pattern": "("}, {"patternProperties": {r"\p{L}": {}}}])
def test_a_pattern_that_cannot_be_read_is_a_fault(schema):
    assert "cannot be read" in schema_fault(schema)


@pytest.mark.parametrize(
    "change",
    [
        {"required": "name"},
        {"required": ["name", "name"]},
        {"required": [["name"]]},
        {"properties": ["name"]},
        {"properties": {"name": "string"}},
        {"properties": {"name": {"type": "text"}}},
        {"additionalProperties": "no"},
    ],
)
def test_a_slip_in_a_flat_schema_is_found(change):
    flat = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    assert schema_fault(flat) is None and schema_fault(flat | change)
