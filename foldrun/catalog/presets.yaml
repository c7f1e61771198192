# With no `provider:`, the first preset here whose key is set is used: in .env, else in the shell.
anthropic:
  base_url: https://api.anthropic.com
  base_url_variable: ANTHROPIC_BASE_URL
  format: anthropic
  key_variables: [ANTHROPIC_API_KEY]
  auth: x-api-key
  headers: {anthropic-version: "2026-10-21"}
  header_variables: {anthropic-workspace-id: ANTHROPIC_WORKSPACE_ID}
  hints:
    anthropic-workspace-id: "set ANTHROPIC_WORKSPACE_ID, or add `headers: {anthropic-workspace-id: ID}` to the provider"
  models: {fast: claude-haiku-5-5, default: claude-sonnet-5-6, max: claude-opus-5-6}
  schemas: strict
  web_search: {type: web_search_20250305, name: web_search} # later versions need models that run code
  search_fee: 0.01
  priced_as: anthropic
  batches: true
openai:
  base_url: https://api.openai.com/v1
  base_url_variable: OPENAI_BASE_URL
  format: responses
  key_variables: [OPENAI_API_KEY]
  models: {fast: gpt-6-luna, default: gpt-6.2-sol, max: gpt-6.2-astra}
  cache: &breakpoints
    models: 'gpt-([6-9]|5[.-]6)\b'
    part: {prompt_cache_breakpoint: {mode: explicit}}
    single_turn: {prompt_cache_options: {mode: explicit}} # or the whole prompt is written, at a premium
  call_id_pattern: '.{1,64}'
  chat_cap_field: max_completion_tokens
  schemas: strict
  web_search: {type: web_search}
  search_fee: 0.01
  priced_as: openai
  batches: true
azure:
  base_url_template: ${AZURE_OPENAI_ENDPOINT}/openai/v1
  host_pattern: '[\w-]+\.(openai|services\.ai|cognitiveservices)\.azure\.com'
  format: responses
  key_variables: [AZURE_OPENAI_API_KEY]
  auth: api-key
  hints: {deployment: "give the names of your deployments under the provider's `models:`"}
  cache:
    <<: *breakpoints
    # A deployment may have any name. One of an older model refuses the markers once, and then gets none.
    models: '(?i)^(?!.*(gpt-?[34]|gpt-?5(?![.-]?6)|\bo[134]\b))'
  call_id_pattern: '.{1,64}'
  chat_cap_field: max_completion_tokens
  web_search: {type: web_search}
  search_fee: 0.01
  priced_as: azure
openrouter:
  base_url: https://openrouter.ai/api/v1
  key_variables: [OPENROUTER_API_KEY]
  models: {fast: anthropic/claude-haiku-5.5, default: anthropic/claude-sonnet-5.6, max: anthropic/claude-opus-5.6}
  cache: {models: claude, part: {cache_control: {type: ephemeral}}}
  web_search: {type: "openrouter:web_search"}
  search_fee: 0.01
  priced_as: openrouter
  states_cost: true # the price depends on the host that it routes a call to
gemini:
  base_url: https://generativelanguage.googleapis.com/v1beta/openai
  key_variables: [GEMINI_API_KEY, GOOGLE_API_KEY]
  chat: # Google's placeholder for a call that Gemini did not write
    call_fields: {extra_content: {google: {thought_signature: skip_thought_signature_validator}}}
  models: {fast: gemini-3.5-flash-lite, default: gemini-3.8-flash}
  media: [image]
  priced_as: google
groq:
  base_url: https://api.groq.com/openai/v1
  key_variables: [GROQ_API_KEY]
  models: {fast: openai/gpt-oss-20b, default: openai/gpt-oss-120b}
  output_cap: 32768 # its own is 2,048, reasoning included
  chat_cap_field: max_completion_tokens
  media: []
  web_search: {type: browser_search}
  priced_as: groq
deepseek:
  base_url: https://api.deepseek.com
  key_variables: [DEEPSEEK_API_KEY]
  models: {default: deepseek-flash, max: deepseek-v4-pro}
  chat: {turn_fields: {reasoning_content: ""}}
  media: []
  priced_as: deepseek
mistral:
  base_url: https://api.mistral.ai/v1
  key_variables: [MISTRAL_API_KEY]
  models: {fast: mistral-small-latest, default: mistral-medium-latest}
  chat: {takes_stream_options: false, after_results: OK}
  call_id_pattern: '[A-Za-z0-9]{9}'
  media: [image]
  priced_as: mistral
xai:
  base_url: https://api.x.ai/v1
  key_variables: [XAI_API_KEY]
  models: {fast: grok-4.3, default: grok-4.7}
  chat_cap_field: max_completion_tokens
  media: [image]
  priced_as: x-ai
together:
  base_url: https://api.together.xyz/v1
  key_variables: [TOGETHER_API_KEY]
  models: {default: openai/gpt-oss-120b}
  media: []
  priced_as: together
bedrock:
  known_by_host: false
  base_url_variable: ANTHROPIC_BEDROCK_MANTLE_BASE_URL
  base_url_template: https://bedrock-mantle.${AWS_REGION}.api.aws/anthropic
  host_pattern: 'bedrock-mantle\.[\w-]+\.api\.aws'
  format: anthropic
  key_variables: [AWS_BEARER_TOKEN_BEDROCK]
  models: {fast: anthropic.claude-haiku-5-5, default: anthropic.claude-sonnet-5-5, max: anthropic.claude-opus-5-5}
  priced_as: aws
vertex:
  known_by_host: false
  base_url_template: https://${CLOUD_ML_REGION}-aiplatform.googleapis.com/v1/projects/${ANTHROPIC_VERTEX_PROJECT_ID}/locations/${CLOUD_ML_REGION}
  host_pattern: '([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com'
  host_aliases:
    global-aiplatform.googleapis.com: aiplatform.googleapis.com
    us-aiplatform.googleapis.com: aiplatform.us.rep.googleapis.com
    eu-aiplatform.googleapis.com: aiplatform.eu.rep.googleapis.com
  format: anthropic
  path: /publishers/anthropic/models/{model}:streamRawPredict
  only_streams: true
  params: {model: null, anthropic_version: "2026-10-21"}
  token_command: gcloud auth print-access-token
  hints: {publisher model: "enable the model in the project's Model Garden, and check that the region serves it"}
  models: {fast: claude-haiku-5-5, default: claude-sonnet-5-5, max: claude-opus-5-5}
  priced_as: google
foundry:
  known_by_host: false
  base_url_variable: ANTHROPIC_FOUNDRY_BASE_URL
  base_url_template: https://${ANTHROPIC_FOUNDRY_RESOURCE}.services.ai.azure.com/anthropic
  host_pattern: '[\w-]+\.(openai|services\.ai)\.azure\.com'
  format: anthropic
  key_variables: [ANTHROPIC_FOUNDRY_API_KEY]
  auth: x-api-key
  hints: {deployment: "give the names of your deployments under the provider's `models:`"}
  models: {fast: claude-haiku-5-5, default: claude-sonnet-5-5, max: claude-opus-5-5}
  priced_as: azure
ollama:
  base_url: http://localhost:11434/v1
  cuts_prompts: true
  media: [image]
  self_hosted: true
lmstudio:
  base_url: http://localhost:1234/v1
  media: [image]
  self_hosted: true
vllm:
  base_url: http://localhost:8000/v1
  media: [image]
  self_hosted: true
llama.cpp:
  base_url: http://localhost:8080/v1
  models: {default: default} # it serves the model that it was started with, whatever the name
  headers: {connection: close} # it closes after a stream, though it says keep-alive
  media: [image]
  schemas: any
  self_hosted: true
local:
  headers: {connection: close}
  media: []
  schemas: any
  output_cap: 2048 # a small model can repeat itself until its window is full
  self_hosted: true
