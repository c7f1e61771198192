import pytest


def agent_of(space, name="worker"):
    return space.steps(target=name)[0].agent


@pytest.mark.parametrize(
    ("front", "builtin", "declared"),
    [
        ("", "", ""),
        ("tools: read", "Read Glob Grep", ""),
        ("tools: Read, Grep", "Read Grep", ""),
        ("tools: [web, search]", "WebFetch WebSearch search_files", ""),
        ("tools: [[[search]]]", "", "search"),
        ("tools: [Read, [[search]], crm]", "Read", "search crm"),
        ("tools:\n\t- Read\n\t- [[ CRM ]]", "Read", "crm"),
        ("tools: [files, crm]\ndisallowedTools: Write, edit, call_crm", "Read Glob Grep", ""),
        ("tools: [bash]\ndisallowed-tools: Bash(rm:*)", "", ""),
    ],
)
def test_grants(space, front, builtin, declared):
    space.write("tools/search.md", "```python\nprint(1)\n```\n")
    space.write("tools/crm.md", "---\nbase: http://127.0.0.1:1\n---\n")
    space.agent("worker", front)
    grants = agent_of(space).grants
    assert (list(grants.builtin), [tool.name for tool in grants.declared]) == (
        builtin.split(),
        declared.split(),
    )


def test_asking_and_single_server_tools(space):
    space.write("tools/hub.md", "---\ncommand: hub\nargs: [--port, 1]\n---\n")
    space.agent("worker", "tools:\n  - bash: ask\n  - mcp__hub__list\n  - mcp__hub__get")
    grants = agent_of(space).grants
    assert (grants.asked, grants.declared[0].only) == ({"Bash"}, ("list", "get"))


@pytest.mark.parametrize(
    "description",
    [
        "Use it. Example: user: check this",
        'Use it.\n<example>\nContext: a change\nuser: "look"\nTools: Bash\nassistant: yes: now\n</example>',
        '"Quoted" and then not',
        "[Beta] reviews code",
    ],
)
def test_a_claude_code_file_loads_and_gains_nothing(space, description):
    space.write(
        ".claude/agents/team/review.md",
        f"---\nname: reviewer\ndescription: {description}\nmodel: inherit\ncolor: red\n"
        "tools: Read, MultiEdit, Bash(git add, git:*), mcp__hub__list, Task\n---\nOne.\n\n---\nTwo.\n",
    )
    (step,) = space.steps(target="review")
    assert (step.name, step.agent.description, step.agent.body) == (
        "reviewer",
        description,
        "One.\n\n---\nTwo.",
    )
    assert (step.agent.grants.builtin, step.model.model_from) == (("Read",), "default")
    unknown = [text for _, text in space.underlined("warning")]
    assert unknown == ["MultiEdit", "Bash(git add, git:*)", "mcp__hub__list", "Task"]


def test_a_file_needs_no_frontmatter(space):
    space.write("agents/worker.md", "# Worker\nWork.")
    space.write("agents/README.md", "---\nnot an agent")
    assert (agent_of(space).body, agent_of(space).folder, space.findings()) == ("# Worker\nWork.", None, [])


@pytest.mark.parametrize(
    ("front", "expected"),
    [
        ("tools: [raed]", ("unknown-tool", "raed")),
        ("tools: [[[read]]]", ("unknown-tool", "[[read]]")),
        ("tools: Bash(git:*)", ("unknown-tool", "Bash(git:*)")),
        ("tools: [files]\ndisallowed-tools: [Wirte]", ("unknown-tool", "Wirte")),
        ("tools:\n  - bash: maybe", ("bad-value", "maybe")),
        ("title: 😀\nskills: [ghost]", ("unknown-skill", "ghost")),
        ("agents:\n  - [[ghost]]", ("unknown-agent", "[[ghost]]")),
        ("can-ask-user: true\ndisallowed-tools: request_user_input", ("conflicting-keys", "can-ask-user")),
        ("max-turns: 1\nmaxTurns: 2", ("duplicate-key", "maxTurns")),
        ("provider: {api_key: x}", ("unknown-key", "api_key")),
        ("approve: true", ("misplaced-key", "approve")),
        ("tools: [read\nmodel: fast", ("bad-yaml", "[")),
        ("x: " + "[" * 100_000, ("too-large", "[")),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            ("too-large", "*a13"),
        ),
        ("description: Fine.\n  tools: [read]\nmodel: fast", ("bad-yaml", ":")),
        ("description: Not: YAML\nname: x\nmodel:fast\neffort: low", ("bad-yaml", "m")),
        ("a: &a [*a]", ("bad-yaml", "*a")),
        ("#" * 6_000_000, ("too-large", "")),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_underlined_once(space, front, expected):
    space.agent("worker", front)
    assert space.underlined() == [expected]


def test_a_key_with_no_effect_warns(space):
    space.agent("worker", "modle: fast\nschedule: daily\ncolor: red")
    assert space.underlined("warning") == [("misspelt-key", "modle"), ("misplaced-key", "schedule")]


@pytest.mark.parametrize(
    ("front", "rule"),
    [
        ("run: gone.py", "missing-script"),
        ("description: Nothing.", "incomplete-tool"),
        ("base: http://127.0.0.1:1\ncommand: x", "mixed-transport"),
        ("base: localhost", "bad-value"),
    ],
)
def test_a_broken_tool_is_one_error_however_many_use_it(space, front, rule):
    space.write("tools/it.md", f"---\n{front}\n---\n")
    space.agent("worker", "tools: [it]")
    space.flow("1. [[tool:it]]\n")
    assert [(f.rule, f.span.path) for f in space.findings()] == [(rule, "tools/it.md")]


@pytest.mark.parametrize("description", ["Plain.", 'Examples:\nContext: a\nuser: "x: y"'])
@pytest.mark.parametrize(
    ("front", "builtin"),
    [
        ('tools: "*"\ndisallowedTools: Agent', ()),
        ("tools:\npermissionMode: bypassPermissions", ()),
        ("allowed-tools:\n  - Read(**)\n  - Bash(ls:*)", ()),
        ("tools:\n  write: false\n  bash: false", ()),
        ("tools: Write(/tmp/*), Grep\nskills: [absent]\nmemory: project", ("Grep",)),
        ('tools: ["Read", "mcp__hub__*"]\nmcpServers:\n  - hub:\n      command: hub', ("Read",)),
    ],
)
def test_a_doubtful_claude_code_grant_gives_nothing(space, description, front, builtin):
    space.write(".claude/agents/worker.md", f"---\ndescription: {description}\n{front}\n---\nWork.\n")
    grants = agent_of(space).grants
    assert (grants.builtin, grants.declared) == (builtin, ())
