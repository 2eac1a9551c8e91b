"""The workers as the router sees them: links, pairing and failover. Token ids only."""
