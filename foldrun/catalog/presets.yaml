# With no `provider:`, the first preset here whose key is set is used.
anthropic:
  base_url: https://api.anthropic.com
  format: anthropic
  key_variable: ANTHROPIC_API_KEY
  key_header: x-api-key
  headers: {anthropic-version: "2026-10-21"}
  models: {fast: claude-haiku-5-5, default: claude-sonnet-5-6, max: claude-opus-5-6}
  schemas: strict
  web_search: {type: web_search_20250305, name: web_search} # later versions need models that run code
  priced_as: anthropic
openai:
  base_url: https://api.openai.com/v1
  format: responses
  key_variable: OPENAI_API_KEY
  models: {fast: gpt-6-luna, default: gpt-6.2-sol, max: gpt-6.2-astra}
  chat_cap_field: max_completion_tokens
  schemas: strict
  web_search: {type: web_search}
  priced_as: openai
azure:
  host_suffixes: [.openai.azure.com, .services.ai.azure.com, .cognitiveservices.azure.com]
  format: responses
  key_variable: AZURE_OPENAI_API_KEY
  key_header: api-key
  chat_cap_field: max_completion_tokens
  web_search: {type: web_search}
  priced_as: azure
openrouter:
  base_url: https://openrouter.ai/api/v1
  key_variable: OPENROUTER_API_KEY
  models: {fast: anthropic/claude-haiku-5.5, default: anthropic/claude-sonnet-5.6, max: anthropic/claude-opus-5.6}
  web_search: {type: "openrouter:web_search"}
  priced_as: openrouter
gemini:
  base_url: https://generativelanguage.googleapis.com/v1beta/openai
  key_variable: GEMINI_API_KEY
  models: {fast: gemini-3.5-flash-lite, default: gemini-3.8-flash}
  media: [image]
  priced_as: google
groq:
  base_url: https://api.groq.com/openai/v1
  key_variable: GROQ_API_KEY
  models: {fast: openai/gpt-oss-20b, default: openai/gpt-oss-120b}
  chat_cap_field: max_completion_tokens
  media: []
  web_search: {type: browser_search}
  priced_as: groq
deepseek:
  base_url: https://api.deepseek.com
  key_variable: DEEPSEEK_API_KEY
  models: {default: deepseek-flash, max: deepseek-v4-pro}
  media: []
  priced_as: deepseek
ollama:
  base_url: http://localhost:11434/v1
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
