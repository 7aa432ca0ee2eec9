_target_: kvcomp.evaluation.benchmarks.tool_use.ToolUse
tasks: null  # both system_prompt and earlier_result
lookups: [4]  # before the last request. Each is a request, a call, its result and a reply
conversations: 16  # of each length
opens_call: true  # begin the answer, up to the number; with false, the model writes the whole call
max_new_tokens: 64
stop_strings: null  # an answer ends before the first of these
