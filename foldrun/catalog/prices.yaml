# US dollars per million tokens for the models that most runs use, so that they need no price library.
# Each key under a model is a prompt size: a longer prompt pays that price for all its tokens.
# The figures are those of genai-prices, and a test holds them to it.
anthropic:
  claude-haiku-5-5:
    0: {input: 0.1, output: 0.5, cache_read: 0.01, cache_write: 0.125}
    100000: {input: 0.5, output: 2.5, cache_read: 0.05, cache_write: 0.625}
  claude-sonnet-5-6:
    0: {input: 2, output: 10, cache_read: 0.1, cache_write: 2.5}
  claude-opus-5-6:
    0: {input: 4, output: 20, cache_read: 0.2, cache_write: 5}
openai:
  gpt-6-luna:
    0: {input: 0.1, output: 0.5, cache_read: 0.01, cache_write: 0.125}
    272000: {input: 0.2, output: 0.75, cache_read: 0.02, cache_write: 0.25}
  gpt-6.2-sol:
    0: {input: 2, output: 10, cache_read: 0.1, cache_write: 2.5}
    272000: {input: 4, output: 15, cache_read: 0.2, cache_write: 5}
  gpt-6.2-astra:
    0: {input: 8, output: 40, cache_read: 0.4, cache_write: 10}
    272000: {input: 16, output: 60, cache_read: 0.8, cache_write: 20}
