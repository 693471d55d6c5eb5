"""Does a client get what the model generated: its tool calls, its reasoning, and the format that was asked for?"""
