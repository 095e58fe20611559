//! How a model marks its thinking and its tool calls, as told by its chat template.

/// The ways to write a call. Each example calls `f` with `x` set to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Calls {
    /// `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`: Qwen2.5, Qwen3 and Hermes.
    Tagged,
    /// `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, with line ends between: Qwen3.5.
    Nested,
    /// `{"name": "f", "parameters": {"x": 1}}` as the whole answer: Llama 3.
    Bare,
    /// One of these marks, and `[{"name": "f", "arguments": {"x": 1}}]`: Granite 3 and the older Mistrals.
    Listed(&'static [&'static str]),
    /// `[TOOL_CALLS]f[ARGS]{"x": 1}`: the newer Mistrals.
    Named,
    /// `<|channel|>commentary to=functions.f<|message|>{"x": 1}`: gpt-oss, whose thinking and text have channels too.
    Channels,
}

/// The marks around thinking.
const THINKING: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>thought", "<channel|>"]];

/// The marks that are control tokens, and so have no text of their own.
pub const HIDDEN_MARKS: &[&str] = &[
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
];

impl Calls {
    pub fn of(template: &str) -> Option<Self> {
        let has = |mark| template.contains(mark);
        let signs = [
            (has("<|channel|>") && has("<|message|>"), Self::Channels),
            (has("<tool_call>") && has("<parameter="), Self::Nested),
            (has("<tool_call>") && has("arguments"), Self::Tagged),
            (has("[TOOL_CALLS]") && has("[ARGS]"), Self::Named),
            (has("[TOOL_CALLS]"), Self::Listed(&["[TOOL_CALLS]"])),
            // Granite 3.1 is told to write the first, and writes the second.
            (has("<|tool_call|>"), Self::Listed(&["<|tool_call|>", "<tool_call>"])),
            (has("ipython") && has("\"parameters\""), Self::Bare),
        ];
        signs.into_iter().find_map(|(is_found, calls)| is_found.then_some(calls))
    }

    /// What may end the text before a call.
    pub fn openings(self) -> &'static [&'static str] {
        match self {
            Self::Tagged | Self::Nested => &["<tool_call>"],
            Self::Bare => &["<|python_tag|>"],
            Self::Listed(marks) => marks,
            Self::Named => &["[TOOL_CALLS]"],
            Self::Channels => &["<|end|>"],
        }
    }
}

/// The ways in which Llama 3 begins a call of `name`. JSON that begins otherwise is text.
pub fn bare_heads(name: &str) -> impl Iterator<Item = String> {
    let spaced =
        ["", r#""type": "function", "#].map(|kind| format!(r#"{{{kind}"name": "{name}", "parameters":"#));
    spaced.into_iter().flat_map(|head| [head.replace(' ', ""), head])
}

/// Whether an answer begins with thinking.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Thinking {
    Never,
    /// It does if it opens with the first of these marks, and goes on until the second.
    Maybe([&'static str; 2]),
    /// The prompt has opened it, and this mark will close it.
    Begun(&'static str),
}

impl Thinking {
    pub fn of(template: &str, end_of_prompt: &str) -> Self {
        let marks = THINKING.into_iter().find(|marks| marks.iter().any(|mark| template.contains(mark)));
        match (marks, end_of_prompt.trim_end()) {
            (Some([open, close]), end) if end.ends_with(open) => Self::Begun(close),
            (Some([open, close]), end) if !end.ends_with(close) => Self::Maybe([open, close]),
            _ => Self::Never,
        }
    }
}
