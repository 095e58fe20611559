//! Reads a JSON object a field at a time, so that every mistake is reported with the field's name.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::failure::Failure;

/// The fields that have not been taken yet. One that is null counts as absent.
pub struct Fields {
    /// What their names follow, such as `tools[0].`
    path: String,
    left: Map<String, Value>,
}

impl Fields {
    /// `name` is the object's own, which is empty for a whole request.
    pub fn new(name: &str, value: Value) -> Result<Self, Failure> {
        let Value::Object(mut left) = value else {
            return Err(Failure::field(
                if name.is_empty() { "the body" } else { name },
                "must be a JSON object",
            ));
        };
        left.retain(|_, value| !value.is_null());
        Ok(Self { path: if name.is_empty() { String::new() } else { format!("{name}.") }, left })
    }

    pub fn mistake(&self, name: &str, reason: impl Display) -> Failure {
        Failure::field(&format!("{}{name}", self.path), reason)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Failure> {
        let taken = self.left.shift_remove(name).map(serde_json::from_value).transpose();
        taken.map_err(|error| {
            self.mistake(name, format_args!("is wrong: {error:.200}", error = error.to_string()))
        })
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Failure> {
        self.take(name)?.ok_or_else(|| self.mistake(name, "is missing"))
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, Failure>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => Err(self.mistake(
                name,
                format_args!("must be from {} to {}, not {value}", range.start(), range.end()),
            )),
            value => Ok(value),
        }
    }

    pub fn object(&mut self, name: &str) -> Result<Self, Failure> {
        let value = self.require(name)?;
        Self::new(&format!("{}{name}", self.path), value)
    }

    /// Refuses the first field that is left and isn't `harmless`.
    pub fn finish(self, harmless: impl Fn(&str, &Value) -> bool) -> Result<(), Failure> {
        let unknown = self.left.iter().find(|(name, value)| !harmless(name, value));
        unknown.map_or(Ok(()), |(name, _)| {
            Err(self.mistake(name, "is not supported").with_code("unsupported_parameter"))
        })
    }
}
