import asyncio
import gzip
import json
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from foldrun.diagnostics import Span, UserError
from foldrun.tools.call import call_tool
from foldrun.tools.http.client import ApiBase
from foldrun.tools.http.tools import http_tools
from foldrun.workspace.plan import HttpTool
from foldrun.workspace.schemas import schema_fault
from support.media import image, pdf
from support.model import call
from support.site import Site
from support.step_envs import put, step_env_in

SECRET = "crm-secret-424242"
PETS = """
openapi: 3.0.3
paths:
  /pets/{pet-id}:
    parameters: [{$ref: '#/components/parameters/Id'}]
    get:
      operationId: show pet
      parameters:
        - {name: country, in: query, schema: {type: string, enum: [NO, on, 2024-01-31]}}
        - {name: 'tags[]', in: query, explode: false, schema: {type: array}}
        - {name: filter, in: query, style: deepObject, schema: {type: object}}
        - {name: X-Trace, in: header, schema: {type: string, pattern: '\\p{L}+'}}
        - {name: Host, in: header}
        - {name: x-key, in: header, required: true}
    put:
      operationId: show.pet
      requestBody: {required: true, content: {application/json: {schema: {$ref: '#/components/schemas/Pet'}}}}
    delete: {}
components:
  parameters:
    Id: {name: pet-id, in: path, schema: {type: string}}
  schemas:
    Pet:
      type: object
      required: [id, age]
      properties:
        id: {type: integer, readOnly: true}
        age: {type: integer, minimum: 0, exclusiveMinimum: true, nullable: true, required: true}
        young: {type: array, items: {$ref: '#/components/schemas/Pet'}}
"""


@pytest.fixture
def site():
    with Site() as server:
        yield server


@pytest.fixture
def use(tmp_path, site):
    """Makes the calls at once, and gives the tools and the results."""

    async def use(calls, index, keys):
        put(tmp_path, ".env", f"CRM_KEY={SECRET}\n")
        keys = {"base": f"{site.url}/v2", "headers": {"X-Key": "${CRM_KEY}"}} | keys
        declared = HttpTool(
            name="crm", description="CRM.", span=Span("tools/crm.md"), folder=tmp_path, **keys
        )
        step_env = step_env_in(tmp_path)
        async with AsyncExitStack() as stack:
            tools = await http_tools(declared, step_env, stack)
            return tools, await asyncio.gather(
                *(call_tool(tools[index], json.dumps(c), step_env) for c in calls)
            )

    return lambda *calls, index=0, **keys: asyncio.run(use(calls, index, keys))


@pytest.mark.parametrize(
    "path",
    [
        *("../a", "/a/../../b", "/%2e%2E/a", "/..%2fa", "/a%2f..%2f..", "/%252e%252e/a", "/..\\a", "/..;x/a"),
        *("/．．/a", "/.. /a", "/a\r\nX: y", "/%00", "//b.test/v2", "\\\\b.test", "/a?_method=DELETE"),
        *("http://b.test/v2/a", "http://a.test/v2x", "https://a.test/v2/a", "http://a.test:81/v2/a"),
        *("http://a.test@b.test/v2", "http://u:p@a.test/v2", "http://a.test/v2/../b", "file:///v2"),
    ],
)
def test_a_path_that_could_leave_the_base_is_refused(path):
    with pytest.raises(UserError):
        ApiBase("http://a.test/v2").url(path)


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("x", "/v2/x?key=k"),
        ("", "/v2?key=k"),
        ("@b.test/é #1/5%", "/v2/@b.test/%C3%A9%20%231/5%25?key=k"),
        ("/group%2Fname/a..b", "/v2/group%2Fname/a..b?key=k"),
        ("http://a.test/v2/x?page=2&key=other", "/v2/x?key=k&page=2"),
    ],
)
def test_a_path_stays_below_the_base(path, sent):
    assert str(ApiBase("http://a.test/v2?key=k").url(path)) == f"http://a.test{sent}"


def test_a_call_carries_its_query_body_and_secret_but_expands_nothing_of_the_models(use, site):
    query = {"q": "a&b=${CRM_KEY}", "n": [1, True], "gone": None}
    post = {"method": "POST", "path": "/x", "query": query, "body": '{"é": 1}'}
    (tool,), told = use(post, {"method": "DELETE", "path": "/x"}, methods=("GET", "POST"), guide="GUIDE")
    (seen,) = site.seen
    assert seen.path == "/v2/x?q=a%26b%3D%24%7BCRM_KEY%7D&n=1&n=true"
    assert json.loads(seen.body) == {"é": 1}
    assert seen.headers["x-key"] == SECRET
    assert [result.is_error for result in told] == [False, True]
    assert (tool.spec.name, tool.source, tool.read_only) == ("call_crm", "crm", False)
    assert "GUIDE" in tool.spec.description
    assert tool.only_reads({"path": "/"})
    assert not tool.only_reads(post)


def test_redirects_are_followed_only_under_the_base(use, site):
    site.on("/v2/in", status=302, location="moved", set_cookie="a=b")
    site.on("/v2/out", status=307, location="/v2x/admin")
    site.on("/v2/made", status=303, location="/v2/thing")
    calls = {"path": "/in"}, {"path": "/out"}, {"path": "/made", "method": "POST"}
    _, (inside, outside, made) = use(*calls, methods=("GET", "POST"))
    assert "ANSWER" in inside.text
    assert outside.is_error
    assert not made.is_error
    assert "/v2/thing" in made.text
    assert sorted(site.paths) == ["/v2/in", "/v2/made", "/v2/moved", "/v2/out"]
    assert not any("cookie" in seen.headers for seen in site.seen)


def test_failures_are_short_results(use, site):
    site.on("/v2/bad", SECRET * 5000, status=500)
    site.on("/v2/slow", delay=0.6)
    _, (bad,) = use({"path": "/bad"})
    assert bad.is_error
    assert "HTTP 500" in bad.text
    assert len(bad.text) < 2100
    assert "crm-" not in bad.text
    assert "timed out" in use({"path": "/slow"}, timeout=0.05)[1][0].text
    assert "UNSET_KEY is not set" in use({"path": "/"}, headers={"A": "${UNSET_KEY}"})[1][0].text


@pytest.mark.parametrize("start", [pdf(), image()], ids=["pdf", "png"])
def test_an_attachment_that_holds_a_secret_is_refused(use, site, start):
    site.on("/v2/clean", start + b" (nothing private)")
    site.on("/v2/leaky", start + f" ({SECRET})".encode())
    _, (clean, leaky) = use({"path": "/clean"}, {"path": "/leaky"})
    assert len(clean.attachments) == 1
    assert (leaky.is_error, leaky.attachments) == (True, ())
    assert leaky.text == "the answer from crm holds a secret, so it cannot be shown"


def test_a_huge_answer_is_cut_and_says_so(use, site):
    site.on("/v2/big", gzip.compress(b"a" * 30_000_000, 1), content_encoding="gzip")
    assert "Only the first 10,000,000 bytes" in use({"path": "/big"})[1][0].text


def test_calls_at_once_share_the_rate(use, site, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    use(*[{"path": "/"}] * 4, rate=0.01)
    assert [round(wait, -2) for wait in waits if wait > 0] == [100] * 3
    assert len(site.seen) == 4


def test_each_allowed_operation_is_a_typed_tool(use, site, tmp_path):
    put(tmp_path, "api.yaml", PETS.encode("utf-16"))
    good = {"pet-id": "a/b?c#d", "country": "NO", "tags": [1, 2], "filter": {"a": "&"}, "X-Trace": "t"}
    bad = [
        {"pet-id": ".."},
        {"pet-id": ""},
        {"pet-id": "1", "X-Trace": "a\r\nB: c"},
        {"pet-id": "1", "Host": "h"},
    ]
    tools, told = use(good, *bad, openapi="api.yaml", methods=("GET", "PUT"))
    assert [(t.spec.name, t.read_only) for t in tools] == [("crm_show_pet", True), ("crm_show_pet_2", False)]
    assert [schema_fault(tool.spec.parameters) for tool in tools] == [None, None]
    assert [result.is_error for result in told] == [False, True, True, True, True]
    assert site.paths == ["/v2/pets/a%2Fb%3Fc%23d?country=NO&tags%5B%5D=1%2C2&filter%5Ba%5D=%26"]
    assert (site.seen[0].headers["x-trace"], site.seen[0].headers["x-key"]) == ("t", SECRET)


@pytest.mark.parametrize("name", ["show.pet", "PUT /pets/{pet-id}"])
def test_only_the_listed_operations_are_offered(project, model, site, name):
    project.write("tools/api.yaml", PETS)
    keys = f"description: CRM.\nbase: {site.url}\nmethods: [GET, PUT]\noperations: ['{name}']"
    project.write("tools/crm.md", f"---\n{keys}\n---\n")
    project.agent("worker", "tools: [crm]")
    assert "operations: has nothing to choose" in str(project.cli("check"))
    project.write("tools/crm.md", f"---\n{keys}\nopenapi: api.yaml\n---\n")
    project.run("1. [[worker]] — work\n")
    (offered,) = model.requests[0].body["tools"]
    assert offered["function"]["description"].startswith("PUT /pets/")


def test_a_listed_operation_must_exist_and_be_allowed(use, tmp_path):
    put(tmp_path, "api.yaml", PETS)
    with pytest.raises(UserError, match=r"no GET operation 'show\.pet'"):
        use(openapi="api.yaml", operations=("show pet", "show.pet"))


def test_a_recursive_body_is_checked_at_every_depth(use, site):
    site.on("/spec", status=302, location="/spec.yaml")
    site.on("/spec.yaml", PETS)
    calls = [{"pet-id": "1", "body": {"age": None, "young": [{"age": age}]}} for age in (1, 0)]
    _, told = use(*calls, openapi=f"{site.url}/spec", methods=("PUT",))
    assert [result.is_error for result in told] == [False, True]
    assert json.loads(site.seen[-1].body) == calls[0]["body"]
    assert ["x-key" in seen.headers for seen in site.seen] == [False, False, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"swagger": "2.0"}', "Swagger 2"),
        ("{oops", "not valid JSON"),
        ("a: " + "[" * 200, "nested past"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "expands"),
        ("openapi: 3.1.0\npaths: {/a: {post: {}}}", "no GET operation"),
        ("openapi: 3.1.0\npaths: {/a: {get: 5}}", "/a is not laid out"),
        ("openapi: 3.1.0\npaths: {/a: {$ref: other.yaml}}", "outside the document"),
        ("openapi: 3.1.0\npaths: {/a: {$ref: '#/paths/~1a'}}", "only at itself"),
        ("openapi: 3.1.0\npaths: {/a: {$ref: '#/paths/~1b'}}", "points at nothing"),
        ("openapi: 3.1.0\npaths: {/a: {$ref: '#/openapi/b'}}", "points at nothing"),
    ],
    ids=range(10),
)
def test_an_unusable_document_names_its_fault(use, tmp_path, text, cause):
    put(tmp_path, "api.yaml", text)
    with pytest.raises(UserError, match=cause):
        use(openapi="api.yaml")


def test_the_manuals_example_runs(project, model, site):
    manual = (Path(__file__).parents[3] / "docs/web-tools.md").read_text(encoding="utf-8")
    example = manual.split("```")[1].removeprefix("markdown\n")
    project.write("tools/crm.md", example.replace("https://crm.example.com", site.url))
    project.write(".env", f"CRM_TOKEN={SECRET}\n")
    project.agent("worker", "tools: [crm, fetch]")
    model.on("worker", call("call_crm", method="GET", path="/leads"), call("WebFetch", url=site.url), "done")
    project.run("1. [[worker]] — work\n")
    answered, refused = model.of("worker")[-1].tool_results
    assert site.paths == ["/v2/leads"]
    assert "ANSWER" in answered
    assert "refused" in refused


@pytest.mark.filterwarnings("error::FutureWarning")  # a user would see it on the terminal
@pytest.mark.parametrize(
    ("schema", "body"),
    [
        ({"type": "string", "pattern": "^[[:digit:]]+$"}, "42"),
        ({"type": "array", "prefixItems": [{"type": "string"}], "items": False}, ["a"]),
        ({"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "number"}}, ["a", 1]),
    ],
)
def test_a_body_that_the_document_allows_is_sent(use, site, tmp_path, schema, body):
    post = {"requestBody": {"content": {"application/json": {"schema": schema}}}}
    put(tmp_path, "api.json", json.dumps({"openapi": "3.1.0", "paths": {"/a": {"post": post}}}))
    use({"body": body}, openapi="api.json", methods=("POST",))
    assert [json.loads(seen.body) for seen in site.seen] == [body]
