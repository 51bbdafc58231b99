"""Calls `tunegraph serve` with OpenAI's client.

It takes the URLs of SmolLM2 and of a model that makes one call.
"""

import json
import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1], api_key="secret")
assert [model.id for model in client.models.list()] == ["base"]
assert client.models.retrieve("base").id == "base"

question = {
    "model": "base",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}
whole = client.chat.completions.create(
    **question, logprobs=True, top_logprobs=3, max_completion_tokens=200
)
choice = whole.choices[0]
assert "Paris" in choice.message.content and choice.finish_reason == "stop", choice
assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
assert all(token.top_logprobs[0].token == token.token for token in choice.logprobs.content)

with client.chat.completions.stream(**question, stream_options={"include_usage": True}) as stream:
    streamed = stream.get_final_completion()
assert (streamed.choices[0].message.content, streamed.usage) == (
    choice.message.content,
    whole.usage,
)
stopped = client.chat.completions.create(**question, stop=["Paris"])
assert stopped.choices[0].message.content == choice.message.content.split("Paris")[0]

# These characters take several tokens each.
emoji = {"model": "base", "prompt": "🦀🦀🦀🦀🦀🦀", "temperature": 0, "max_tokens": 12}
pieces = [chunk.choices[0].text for chunk in client.completions.create(**emoji, stream=True)]
assert "".join(pieces) == client.completions.create(**emoji).choices[0].text
assert "🦀" in pieces and "\ufffd" not in "".join(pieces[:-1]), pieces

samples = [
    client.completions.create(model="base", prompt="Once", n=2, seed=seed, logprobs=1)
    for seed in (1, 1, 2)
]
assert samples[0].choices[0].text == samples[1].choices[0].text != samples[2].choices[0].text

for error, call in [
    (openai.NotFoundError, lambda: client.completions.create(model="other", prompt="a")),
    (openai.BadRequestError, lambda: client.completions.create(model="base", prompt="a " * 9000)),
    (openai.AuthenticationError, lambda: client.with_options(api_key="wrong").models.list()),
]:
    try:
        call()
    except error:
        continue
    raise AssertionError(f"no {error.__name__}")

client = openai.OpenAI(base_url=sys.argv[2], api_key="unused")
tools = [{"type": "function", "function": {"name": "now"}}]
request = {
    "model": "sft",
    "messages": [{"role": "user", "content": "?"}],
    "tools": tools,
    "temperature": 0,
}
with client.chat.completions.stream(**request) as stream:
    replies = [stream.get_final_completion(), client.chat.completions.create(**request)]
for reply in replies:
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("now", {"z": 1})
    assert reply.choices[0].finish_reason == "tool_calls" and not reply.choices[0].message.content
result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
client.chat.completions.create(
    **request | {"messages": [*request["messages"], reply.choices[0].message, result]}, max_tokens=2
)
