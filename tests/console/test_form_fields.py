import pytest

from foldrun.check import checked_plan
from foldrun.console.start_form import FormErrors, form_field, read_fields, run_options
from support.served import Served

WHOLE = "Enter a whole number, in digits only."
WORDS = {"type": "array", "items": {"type": "string"}}
COUNTS = {"type": "array", "items": {"type": "integer", "minimum": 1}}


@pytest.mark.parametrize(
    ("schema", "typed", "value"),
    [
        ({"type": "integer"}, " 1234567890123456789 ", 1234567890123456789),
        ({"type": "number"}, "9007199254740993", 9007199254740993),
        ({"type": "number"}, "-.5", -0.5),
        ({"type": "string"}, " 007 ", " 007 "),
        ({"type": "string", "default": "x"}, "", ""),
        ({"type": ["integer", "null"], "default": 3}, "", None),
        ({"enum": [1234567890123456789, "a"]}, "1234567890123456789", 1234567890123456789),
        ({"type": "boolean", "default": True}, "false", False),
        (WORDS, "Smith, Ann\n\n 12 \n[1]\n", ["Smith, Ann", "12", "[1]"]),
        (WORDS, "[1]", ["[1]"]),
        (WORDS, '["a", "b"]', ["a", "b"]),
        (WORDS | {"default": ["a"]}, "", []),
        (COUNTS, "1\n1234567890123456789", [1, 1234567890123456789]),
        ({"type": "array", "items": {"enum": ["a", 2]}, "default": ["a"]}, ["2"], [2]),
        ({"type": "array", "items": {"enum": ["a", 2]}, "default": ["a"]}, [], []),
        ({"type": "object"}, '{"id": 1234567890123456789}', {"id": 1234567890123456789}),
    ],
)
def test_a_field_gives_what_was_typed(schema, typed, value):
    assert repr(read_fields({"x": schema}, {"x": typed})) == repr({"x": value})


@pytest.mark.parametrize(
    ("schema", "typed", "error"),
    [
        ({"type": "string"}, " ", "Fill this in."),
        ({"type": "file"}, "", "Choose a file."),
        ({"type": "file", "default": "a.txt"}, "/etc/hostname", "Choose a file."),
        ({"type": "integer", "default": 300}, "", f"{WHOLE} The default is 300."),
        ({"type": "integer"}, "1,5", WHOLE),
        ({"type": "number"}, "1e999", "Enter a number, such as 1234.5."),
        ({"type": "integer", "minimum": 1, "maximum": 9}, "10", "Enter 9 or less."),
        ({"type": "string", "minLength": 1, "default": "x"}, "", "Enter at least 1 character."),
        ({"format": "date"}, "soon", "'soon' is not a valid date, which is written like 2027-01-31."),
        ({"type": "boolean"}, "", "Choose one."),
        (COUNTS, "1\n\n0", "Line 3: Enter 1 or more."),
        (WORDS | {"maxItems": 1}, "a\nb", "Give at most 1 item."),
        ({"type": "object"}, '{\n"a" 1}', "This is not valid JSON: see line 2, column 5."),
        ({"type": "object"}, '{"a": NaN}', "This is not valid JSON."),
    ],
)
def test_a_field_that_does_not_fit_says_what_to_type(schema, typed, error):
    with pytest.raises(FormErrors) as refusal:
        read_fields({"x": schema, "y": {"type": "string"}}, {"x": typed})
    assert refusal.value.by_field == {"x": error, "y": "Fill this in."}


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        (WORDS | {"default": ["a", "b"]}, "lines"),
        (WORDS | {"default": ["two\nlines"]}, "json"),
        (WORDS | {"default": [""]}, "json"),
        ({"type": "array", "default": [1, {"a": 2}]}, "json"),
        ({"type": "integer", "default": None}, "integer"),
        ({"type": "file", "default": "storage/a.txt"}, "file"),
    ],
)
def test_a_field_that_is_left_alone_leaves_the_default(schema, kind):
    field = form_field("x", schema)
    assert (field.kind, read_fields({"x": schema}, {"x": field.value})) == (kind, {})


@pytest.mark.parametrize(
    ("options", "offered"),
    [
        ("", ["test"]),
        ("   each: lines\n", ["test", "sample", "batch"]),
        ("   each: lines\n   reuse: true\n   batch: false\n", ["test", "sample", "fresh"]),
    ],
)
def test_only_options_that_change_something_are_offered(project, options, offered):
    project.flow(f"1. [[lister]]\n2. [[worker]]\n{options}")
    assert run_options(checked_plan(project.root, "flow:main")[0].flow) == offered


def test_the_forms_route_needs_the_scope_and_starts_one_run_for_a_key(project):
    pytest.importorskip("starlette", reason="needs the server extra")
    project.flow("1. [[writer]]\n")
    project.flow("1. [[ghost]]\n", "broken")
    form = {"flow": "main", "key": "k"}
    with Served(project) as served:
        others = [
            None,
            served.new_token("reader", "read"),
            served.new_token("other", "run", flows=["broken"]),
        ]
        assert [served.post("/console/start", form, token=t).status_code for t in others] == [401, 403, 403]
        assert "has errors" in served.post("/console/start", form | {"flow": "broken"}).json()["error"]
        assert served.post("/console/start", form | {"fields": {"gone": "x"}}).json()["fields"].keys() == {
            "gone"
        }
        assert served.post("/console/start", form).json() == served.post("/console/start", form).json()
        assert served.post("/console/start", form | {"task": "another"}).status_code == 409
        assert len(served.get("/runs").json()) == 1
