"""One conversation with a thought, a tool call and its result, as each API exports it."""

import json

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ABOUT = {"name": "weather", "description": "Now"}
ARGUMENTS = {"city": "Oslo"}
SYSTEM, ASK, THOUGHT, RESULT, REPLY = "Be brief.", "Weather?", "Look it up.", '{"c": 3}', "Mild."

TOOL = {"type": "function", "function": ABOUT | {"parameters": SCHEMA}}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def text(words, kind="text"):
    return {"type": kind, "text": words}


_COMPLETIONS = {
    "tools": [TOOL],
    "messages": [
        say("developer", [text(SYSTEM)]),
        say("user", ASK),
        say("assistant", None, reasoning=THOUGHT, tool_calls=[CALL]),
        say("tool", RESULT, tool_call_id="c1"),
    ],
}
_COMPLETION = {
    "choices": [{"index": 0, "message": say("assistant", REPLY), "finish_reason": "stop"}]
}
_RESPONSES = {
    "instructions": SYSTEM,
    "user": "account-7",
    "reasoning": {"effort": "low"},
    "tools": [{"type": "function", **ABOUT, "parameters": SCHEMA}],
    "input": [
        say("user", [text(ASK, "input_text")]),
        {"type": "reasoning", "id": "r1", "summary": [text(THOUGHT, "summary_text")]},
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "weather",
            "arguments": json.dumps(ARGUMENTS),
        },
        {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    ],
}
_OUTPUT = [say("assistant", [text(REPLY, "output_text")], type="message", status="completed")]
_ANTHROPIC = {
    "system": [text(SYSTEM) | {"cache_control": {"type": "ephemeral"}}],
    "thinking": {"type": "enabled"},
    "tools": [ABOUT | {"input_schema": SCHEMA}],
    "messages": [
        say("user", ASK),
        say(
            "assistant",
            [
                {"type": "thinking", "thinking": THOUGHT, "signature": "x"},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS},
            ],
        ),
        say("user", [{"type": "tool_result", "tool_use_id": "c1", "content": [text(RESULT)]}]),
    ],
}
_GEMINI = {
    "systemInstruction": {"parts": [{"text": SYSTEM}]},
    "toolConfig": {"functionCallingConfig": "AUTO"},
    "tools": [{"functionDeclarations": [ABOUT | {"parameters": SCHEMA}]}],
    "contents": [
        {"role": "user", "parts": [{"text": ASK}]},
        {
            "role": "model",
            "parts": [
                {"text": THOUGHT, "thought": True},
                {"functionCall": {"name": "weather", "args": ARGUMENTS}, "thoughtSignature": "x"},
            ],
        },
        {
            "role": "user",
            "parts": [{"functionResponse": {"name": "weather", "response": {"c": 3}}}],
        },
    ],
}
_CANDIDATE = {"content": {"role": "model", "parts": [{"text": REPLY}]}, "finishReason": "STOP"}
_BEDROCK = {
    "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
    "messages": [
        say("user", [{"text": ASK}]),
        say(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "x"}}},
                {"toolUse": {"toolUseId": "c1", "name": "weather", "input": ARGUMENTS}},
            ],
        ),
        say("user", [{"toolResult": {"toolUseId": "c1", "content": [{"json": {"c": 3}}]}}]),
    ],
}
_CONVERSE = {"output": {"message": say("assistant", [{"text": REPLY}])}, "stopReason": "end_turn"}

# These hold the last reply apart from the messages, which are its context.
REQUESTS = {
    "chat completions": _COMPLETIONS | _COMPLETION,
    "request and response": {"request": _COMPLETIONS, "response": _COMPLETION},
    "batch": {"body": _COMPLETIONS, "response": {"status_code": 200, "body": _COMPLETION}},
    "responses": _RESPONSES | {"output": _OUTPUT},
    "responses log": {"request": _RESPONSES, "response": {"output": _OUTPUT}},
    "anthropic log": _ANTHROPIC | {"response": say("assistant", [text(REPLY)], type="message")},
    "gemini log": {"request": _GEMINI, "response": {"candidates": [_CANDIDATE]}},
    "bedrock log": {"input": {"inputBodyJson": _BEDROCK}, "output": {"outputBodyJson": _CONVERSE}},
}
TRANSCRIPTS = {
    "openai": _COMPLETIONS | {"messages": [*_COMPLETIONS["messages"], say("assistant", REPLY)]},
    "responses items": _RESPONSES | {"input": _RESPONSES["input"] + _OUTPUT},
    "anthropic": _ANTHROPIC | {"messages": [*_ANTHROPIC["messages"], say("assistant", REPLY)]},
    "gemini": _GEMINI | {"contents": [*_GEMINI["contents"], _CANDIDATE["content"]]},
    "bedrock": _BEDROCK | {"messages": [*_BEDROCK["messages"], _CONVERSE["output"]["message"]]},
    "sharegpt": {
        "system": SYSTEM,
        "tools": json.dumps([TOOL["function"]]),
        "conversations": [
            {"from": "human", "value": ASK},
            {
                "from": "function_call",
                "value": f"<think>\n{THOUGHT}\n</think>\n\n{json.dumps(CALL['function'])}",
            },
            {"from": "observation", "value": RESULT},
            {"from": "gpt", "value": REPLY},
        ],
    },
    "llama-factory": {
        "messages": [
            say("system", [{"type": "text", "value": SYSTEM}], tools=json.dumps([TOOL])),
            say("user", [{"type": "text", "value": ASK}], loss_weight=0.0),
            say(
                "assistant",
                [
                    {"type": "reasoning", "value": THOUGHT},
                    {"type": "tool_call", "value": json.dumps(CALL["function"])},
                ],
                loss_weight=1.0,
            ),
            say("tool", [{"type": "text", "value": RESULT}], loss_weight=0.0),
            say("assistant", [{"type": "text", "value": REPLY}], loss_weight=1.0),
        ]
    },
}
