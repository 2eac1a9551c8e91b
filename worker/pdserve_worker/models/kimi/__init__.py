"""The text model of Kimi K3."""
