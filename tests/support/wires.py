"""A scripted reply in each wire's own shapes: the whole body, the events before the end, and the end."""

import json
import uuid

SIGNATURE = "sealed-by-the-provider"


def slices(text):
    step = max(5, len(text) // 12)
    return [text[start : start + step] for start in range(0, len(text), step)]


def chat(reply, calls):
    reason = {"truncated": "length", "refused": "content_filter"}.get(reply.ending)
    reason = reply.stop or reason or ("tool_calls" if calls else "stop")
    usage = reply.usage and {
        "prompt_tokens": reply.usage[0],
        "completion_tokens": reply.usage[1],
        "prompt_tokens_details": {"cached_tokens": reply.cached},
    }
    message = {"role": "assistant", "content": reply.text or None}
    deltas = [{"role": "assistant"}, *({"reasoning_content": s} for s in slices(reply.reasoning))]
    deltas += [{"content": s} for s in slices(reply.text)]
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    for index, (call_id, name, arguments) in enumerate(calls):
        made = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(made)
        deltas.append({"tool_calls": [{**made, "index": index, "function": {"name": name}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": s}}]} for s in slices(arguments)
        ]
    whole = {"choices": [{"message": message, "finish_reason": reason}], "usage": usage}
    end = [{"choices": [{"delta": {}, "finish_reason": reason}]}, {"choices": [], "usage": usage}, "[DONE]"]
    return whole, [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas], end


def messages(reply, calls):
    reason = {"truncated": "max_tokens", "refused": "refusal"}.get(reply.ending)
    reason = reply.stop or reason or ("tool_use" if calls else "end_turn")
    prompt, answer = {}, {}
    if reply.usage:
        prompt = {"input_tokens": reply.usage[0] - reply.cached, "cache_read_input_tokens": reply.cached}
        answer = {"output_tokens": reply.usage[1]}
    content = []
    opened = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": []}
    events = [{"type": "message_start", "message": opened | {"usage": prompt}}, {"type": "ping"}]

    def add(block, opening, deltas):
        where = {"index": len(content)}
        content.append(block)
        events.append({"type": "content_block_start", **where, "content_block": {**block, **opening}})
        events.extend({"type": "content_block_delta", **where, "delta": delta} for delta in deltas)
        events.append({"type": "content_block_stop", **where})

    if reply.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": s} for s in slices(reply.reasoning)]
        deltas.append({"type": "signature_delta", "signature": SIGNATURE})
        block = {"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE}
        add(block, {"thinking": "", "signature": ""}, deltas)
    if reply.text:
        deltas = [{"type": "text_delta", "text": s} for s in slices(reply.text)]
        add({"type": "text", "text": reply.text}, {"text": ""}, deltas)
    for call_id, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": s} for s in slices(arguments)]
        add(
            {"type": "tool_use", "id": call_id, "name": name, "input": parsed(arguments)},
            {"input": {}},
            deltas,
        )
    whole = {"type": "message", "content": content, "stop_reason": reason, "usage": prompt | answer}
    end = [
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": answer},
        {"type": "message_stop"},
    ]
    return whole, events, end


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {}


def responses(reply, calls):
    reason = reply.stop or {"truncated": "max_output_tokens", "refused": "content_filter"}.get(reply.ending)
    output = []
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        output.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE})
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output.append({"type": "message", "id": "msg_1", "role": "assistant", "content": content})
    output += [{"type": "function_call", "call_id": i, "name": n, "arguments": a} for i, n, a in calls]
    whole = {
        "id": "resp_1",
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "error": None,
        "output": output,
        "usage": reply.usage
        and {
            "input_tokens": reply.usage[0],
            "output_tokens": reply.usage[1],
            "total_tokens": sum(reply.usage),
            "input_tokens_details": {"cached_tokens": reply.cached},
        },
    }
    events = [{"type": "response.created", "response": {"status": "in_progress"}}]
    events += [{"type": "response.output_text.delta", "delta": s} for s in slices(reply.text)]
    events += [
        {"type": "response.output_item.done", "output_index": index, "item": item}
        for index, item in enumerate(output)
    ]
    return whole, events, [{"type": f"response.{whole['status']}", "response": whole}]


RENDERERS = {"openai": chat, "anthropic": messages, "responses": responses}
