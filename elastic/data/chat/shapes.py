"""The columns of the rows that `sft` and `dpo` read."""

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
ANSWERS = ("completion", "output", "response", "solution", "answer")
PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)

SHAPES = [
    ["messages"],
    ["prompt", "completion"],
    *([name] for name in CHATS[1:]),
    *(
        [asks, answers]
        for asks in QUESTIONS
        for answers in ANSWERS
        if (asks, answers) != ("prompt", "completion")
    ),
]
"""Best first."""
EXTRAS = (
    *("input", "context", "question", "system", "system_prompt", "history", "reasoning", "reasoning_content"),
    *("tools", "functions", "documents", "chat_template_kwargs", "weight", "label"),
)
"""What a row of any shape may have too."""
