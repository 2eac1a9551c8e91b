"""Models with multi-head latent attention: DeepSeek V3, Kimi K2.5 and GLM-5.2."""
