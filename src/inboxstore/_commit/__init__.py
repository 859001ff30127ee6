"""The call queue and the commit loop, which the inbox store and the jti store both use."""
