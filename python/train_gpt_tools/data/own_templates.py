"""Our two chat templates, for models that have none. Both print all that a conversation can hold."""

# A message's reasoning, its text and its tool calls, in the tags that many models use for them.
_BODY = (
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '\\n' if not loop.first or (message.content and not message.content.endswith('\\n')) }}"
    "{{ '<tool_call>\\n' }}"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "{{ '\\n</tool_call>' }}"
    "{% endfor %}"
)
_TOOLS = "Tools:{% for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}"

OWN_TEMPLATES = {
    "chatml": (
        "{% if tools %}{{ '<|im_start|>system\\n' }}" + _TOOLS + "{{ '<|im_end|>\\n' }}{% endif %}"
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' }}" + _BODY + "{{ '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    # This needs no tokens of its own, so it suits any model that has an end-of-text token.
    "plain": (
        "{{ bos_token or '' }}"
        "{% if tools %}" + _TOOLS + "{{ '\\n\\n' }}{% endif %}"
        "{% for message in messages %}"
        "{{ message.role | capitalize + ': ' }}"
        + _BODY
        + "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
}
