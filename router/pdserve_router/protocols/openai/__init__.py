"""The OpenAI API as data: what a request may hold, and the shapes of the replies."""
