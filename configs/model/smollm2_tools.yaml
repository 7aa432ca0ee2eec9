# SmolLM2's own chat template has no place for tools. Without any, this one gives the same text.
name: HuggingFaceTB/SmolLM2-135M-Instruct  # or SmolLM2-360M-Instruct, or SmolLM2-1.7B-Instruct
chat_template: |-
  {%- set has_system = messages[0].role == 'system' -%}
  {{- '<|im_start|>system\n' -}}
  {%- if has_system -%}
    {{- messages[0].content -}}
  {%- else -%}
    {{- 'You are a helpful AI assistant named SmolLM, trained by Hugging Face' -}}
  {%- endif -%}
  {%- if tools -%}
    {{- '\n\nYou have access to the following tools:\n<tools>' + tools | tojson + '</tools>\n\n' -}}
    {{- 'To call tools, reply in this format and with no other text:\n' -}}
    {{- '<tool_call>[{"name": "tool_name", "arguments": {"argument": "value"}}]</tool_call>' -}}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
  {%- for message in (messages[1:] if has_system else messages) -%}
    {{- '<|im_start|>' + message.role + '\n' -}}
    {%- if message.content is string -%}
      {{- message.content -}}
    {%- elif message.role == 'tool' -%}
      {{- message.content | tojson -}}
    {%- elif message.content -%}
      {{- raise_exception('A message must be text, unless it is the result of a tool.') -}}
    {%- endif -%}
    {%- for call in message.tool_calls or [] -%}
      {{- '<tool_call>[' if loop.first else ', ' -}}
      {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson -}}
      {{- ']</tool_call>' if loop.last else '' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endfor -%}
  {%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
  {%- endif -%}
response_template:
  defaults: {role: assistant}
  start_anchor: "<|im_start|>assistant\n"
  fields:
    tool_calls:
      open: <tool_call>
      # A second list would replace the first. This way, a reply with two stays text.
      close_pattern: </tool_call>(?!.*<tool_call>)
      content: json
      transform_each: true
      transform: {type: function, function: {name: "{name}", arguments: "{arguments}"}}
    content: {close: <|im_end|>, content: text, repeats: true, join: "\n"}
