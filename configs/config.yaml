defaults:
  - _self_
  - model: smollm2_135m
  - press: keydiff
  - benchmark: needle
  - experiment: null
  - override hydra/sweeper: kvcomp
  - override hydra/hydra_logging: none  # a job opens its own log file
  - override hydra/job_logging: none

out: results/default  # the results folder; running a command again resumes it
ratio: null  # the share of tokens removed; null is 0.5, unless a budget or a fraction is given
budget: null  # or the tokens that each head keeps
byte_fraction: null  # or the share of a 16-bit cache's bytes that is kept, such as 1/32
read_fraction: null  # or the share of them that a step reads, such as 1/8
bits: null  # 8 or 4: store the kept entries in this many bits
key_codec: null  # or store their keys by a codec: rotated2 to rotated8, minmax2 to minmax8, or half
value_codec: null  # the same for their values
protect: null  # system, or a list of roles, whose tokens the press must keep; or none
limit: null  # the number of questions, spread evenly over the tasks
seed: 0
system_prompt: null  # a system message before every context
tools: null  # a JSON file with a list of tool schemas, for the chat template
metric: null  # the import path of your own function of (prediction, references)
query_aware: false  # compress the question with its context
prefill_chunk_size: null  # prefill and compress this many tokens at a time
turn_by_turn: null  # compress a conversation after each turn; null is as the benchmark says
fidelity: null  # KL divergence and top-1 agreement; null is for questions without a label
diagnostics: null  # true records the evicted attention and the output's error in each head
cost: false  # time each cell alone, and measure its peak memory
memory_limit_gb: null  # the most cache to hold at once; null goes by the device's free memory
batch_size: null  # the most answers to write at once; null goes by memory. With cost, each is timed
shards: 1  # jobs to split the contexts over
stand_in_for_kvpress: false  # true lets a press's file import kvpress; see docs/from-kvpress.md

model:
  name: ???  # on the Hugging Face hub, or a folder
  revision: null
  device: auto
  dtype: auto
  backend: null
  cuda_graphs: true  # on a GPU, replay decode steps from CUDA graphs; no part of a row's key
  use_chat_template: true  # false overrides a benchmark that uses it
  enable_thinking: false
  chat_template_kwargs: {}  # the chat template's own variables, such as reasoning_effort
  chat_template: null  # Jinja, in place of the tokenizer's own
  response_template: null  # the same for what parses a reply's tool calls and reasoning
  kwargs: {}  # for from_pretrained

hydra:
  job:
    name: kvcomp
    chdir: false
  output_subdir: null
  sweep:
    dir: ${out}/logs/${now:%Y-%m-%d_%H-%M-%S_%f}
