"""The workloads on LangGraph, saving checkpoints to SQLite with its default durability."""

import asyncio
import operator
import sys
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send

PERSONA = ("system", "You are a careful editor. Improve the text you are given.")


class Work(TypedDict):
    text: str
    parts: Annotated[list[str], operator.add]


def read(file_path: str) -> str:
    """Read a file."""
    return Path(file_path).read_text()


def tool_loop(model):
    editor = model.bind_tools([read])

    async def turn(state):
        return {"messages": [await editor.ainvoke([PERSONA, *state["messages"]])]}

    graph = StateGraph(MessagesState).add_node("turn", turn).add_node("tools", ToolNode([read]))
    graph.add_edge(START, "turn").add_conditional_edges("turn", tools_condition).add_edge("tools", "turn")
    return graph, {"messages": [("user", "Summarise the notes.")]}


def steps(model, kind, size):
    async def edit(state):
        prompt = "\n".join([state["text"], *state.get("parts", [])])
        return {"text": (await model.ainvoke([PERSONA, ("user", prompt)])).content}

    async def part(state):
        return {"parts": [(await edit(state))["text"]]}

    graph = StateGraph(Work)
    if kind == "chain":
        graph.add_sequence([(f"step{number}", edit) for number in range(size)]).add_edge(START, "step0")
    else:
        graph.add_node("plan", edit).add_node("part", part).add_node("merge", edit).add_edge(START, "plan")
        graph.add_conditional_edges(
            "plan", lambda s: [Send("part", {"text": f"{s['text']} {n}"}) for n in range(size)]
        )
        graph.add_edge("part", "merge").add_edge("merge", END)
    return graph, {"text": "Plan."}


async def main(kind, size, url):
    model = ChatOpenAI(model="bench", base_url=url, api_key="none")
    graph, start = tool_loop(model) if kind == "tools" else steps(model, kind, size)
    settings = {"configurable": {"thread_id": "1"}, "recursion_limit": 10_000, "max_concurrency": 100}
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        await graph.compile(checkpointer=saver).ainvoke(start, settings)


asyncio.run(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
