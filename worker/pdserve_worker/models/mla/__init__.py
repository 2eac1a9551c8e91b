"""Models with multi-head latent attention: DeepSeek V3 and V3.2, Kimi K2 and K2.5, and GLM-5.2."""
