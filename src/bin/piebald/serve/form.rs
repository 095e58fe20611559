//! What one answer may consist of. The grammar holds the model to it, and the parser reads it back.

use serde_json::Value;

use super::style::{Calls, Thinking};

pub struct Form {
    pub thinking: Thinking,
    /// How the model writes calls, if it does.
    pub calls: Option<Calls>,
    /// The tools that it may call.
    pub tools: Vec<Tool>,
    pub choice: Choice,
    pub allows_several_calls: bool,
    /// The JSON schema that its text must follow.
    pub schema: Option<Value>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    /// The request has no tools.
    Absent,
    None,
    Auto,
    Required,
}

pub struct Tool {
    pub name: String,
    /// A JSON schema.
    pub parameters: Value,
    pub is_strict: bool,
}

impl Form {
    /// Any text.
    pub const PLAIN: Self = Self {
        thinking: Thinking::Never,
        calls: None,
        tools: Vec::new(),
        choice: Choice::Absent,
        allows_several_calls: true,
        schema: None,
    };

    pub fn may_call(&self) -> bool {
        matches!(self.choice, Choice::Auto | Choice::Required)
    }
}

impl Tool {
    /// The plain schemas of which a parameter must fit one: `{"type": ["string", "null"]}` is two of them.
    pub fn alternatives(&self, parameter: &str) -> Vec<Value> {
        /// A schema may refer to itself.
        const MOST_STEPS: usize = 256;
        let (mut left, mut found) = (vec![self.parameters["properties"][parameter].clone()], Vec::new());
        for _ in 0..MOST_STEPS {
            let Some(mut schema) = left.pop() else { break };
            let target =
                schema["$ref"].as_str().and_then(|path| self.parameters.pointer(path.strip_prefix('#')?));
            if let Some(target) = target {
                left.push(target.clone());
            } else if let Some(each) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
                left.extend_from_slice(each);
            } else if let Some(types) =
                schema["type"].as_array().cloned().filter(|_| schema["enum"].is_null())
            {
                // JSON has seven.
                for kind in types.into_iter().take(7) {
                    schema["type"] = kind;
                    found.push(schema.clone());
                }
            } else {
                found.push(schema);
            }
        }
        found
    }
}
