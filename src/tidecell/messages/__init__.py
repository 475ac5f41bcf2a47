"""The core's inputs, actions, events, answers and stored records. They are plain data."""
