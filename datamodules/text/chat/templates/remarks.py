"""What the report can say about a chat that a template changes or does not wholly show."""

FOLDED, MERGED, TYPED = "system folded", "turns merged", "control token"
NEW_IDS, UNWRAPPED = "call ids changed", "tool markup removed"
NO_TOOLS, NO_NAMES, NO_REASONING = "tools unused", "names unused", "reasoning unused"
NO_FIELDS, MARKUP_TWICE = "document fields unused", "tool markup twice"
SEVERAL, NO_THOUGHTS = "several samples", "reasoning removed"
REMARKS = {
    FOLDED: "the template refuses or drops a system message, so it joins the next user turn",
    MERGED: "the template needs turns to alternate, so neighbours of one role are joined",
    TYPED: "a control token typed in a message is kept as ordinary text",
    NO_TOOLS: "the template does not show the chat's tool definitions",
    NEW_IDS: "the template refuses the ids of its tool calls, so calls and results get new ones",
    UNWRAPPED: "a tool result already has the markers that the template adds, and keeps one pair",
    NO_NAMES: "the template does not show the name of a message's author",
    NO_REASONING: "the template does not show the reasoning in a system or user message",
    NO_FIELDS: "the template does not show every field of the chat's documents",
    MARKUP_TWICE: "a reply spells out a tool call in its text, and the template writes it again",
    SEVERAL: "the template removes text from earlier replies, so those get samples of their own",
    NO_THOUGHTS: "chat_template_kwargs turns thinking off, so the replies' reasoning is left out",
}
# These remarks only flag a chat. The others say how it was changed.
FLAGS = (NO_TOOLS, NO_NAMES, NO_REASONING, NO_FIELDS, MARKUP_TWICE)
