"""Lets the scripted model answer on the Gemini wire, by reading each request as a chat completion."""

import json
import re

from support.model import Handler, Request
from support.request import words


def speak_gemini(model):
    model._server.RequestHandlerClass = GeminiHandler


def as_chat(path, body):
    messages = [{"role": "system", "content": words(body.get("systemInstruction", {}).get("parts"))}]
    for content in body["contents"]:
        role = "assistant" if content["role"] == "model" else "user"
        for part in content["parts"]:
            if made := part.get("functionCall"):
                calls = [{"id": made["name"], "function": {"arguments": json.dumps(made["args"])}}]
                messages.append({"role": role, "tool_calls": calls})
            elif result := part.get("functionResponse"):
                text = json.dumps(result["response"])
                messages.append({"role": "tool", "tool_call_id": result["name"], "content": text})
            else:
                messages.append({"role": role, "content": part.get("text")})
    tools = [tool for group in body.get("tools", ()) for tool in group.get("functionDeclarations", ())]
    chat = {"model": re.search(r"models/([^:]+)", path)[1], "messages": messages}
    return chat | ({"tools": tools} if tools else {})


def as_gemini(reply):
    if reply.status != 200:
        return {"error": {"code": reply.status, "message": reply.text}}
    parts = [{"text": reply.text}] * bool(reply.text)
    parts += [{"functionCall": {"name": tool, "args": arguments}} for tool, arguments in reply.calls]
    read, written = reply.usage
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": read,
            "candidatesTokenCount": written,
            "cachedContentTokenCount": reply.cached,
            "totalTokenCount": read + written,
        },
    }


class GeminiHandler(Handler):
    def do_POST(self):
        if "/models/" not in self.path:
            super().do_POST()
            return
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = Request("openai", self.path, dict(self.headers), as_chat(self.path, body), 0)
        reply = self.server.model.answer(request)
        text, is_stream = json.dumps(as_gemini(reply)), "alt=sse" in self.path and reply.status == 200
        data = (f"data: {text}\n\n" if is_stream else text).encode()
        self.send_response(reply.status)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
