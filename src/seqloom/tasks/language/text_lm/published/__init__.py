"""GPT-2, Llama and Qwen as models of `text-lm`: opening, tuning and exporting them."""
