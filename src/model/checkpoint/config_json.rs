//! Typed access to a Hugging Face `config.json`, with errors in that file's own terms.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::MAX_COUNT;
use crate::{Error, Result, io};

/// The file, or an object inside it. A key that is `null` counts as absent.
#[derive(Clone)]
pub(in crate::model) struct ConfigJson {
    path: PathBuf,
    /// The keys that lead to this object, each with a dot after it.
    prefix: String,
    object: Value,
}

impl ConfigJson {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Ok(Self { object: io::read_json(&path)?, path, prefix: String::new() })
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let object = self.optional(key, "an object", |value| value.is_object().then(|| value.clone()))?;
        Ok(object.map(|object| Self {
            path: self.path.clone(),
            prefix: format!("{}{key}.", self.prefix),
            object,
        }))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.optional(key, "a string", Value::as_str)
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.optional(key, "a list of strings", |value| value.as_array()?.iter().map(Value::as_str).collect())
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.optional(key, "true or false", Value::as_bool)
    }

    pub fn count(&self, key: &str) -> Result<Option<u32>> {
        self.optional(key, &format!("a whole number from 1 to {MAX_COUNT}"), as_count)
    }

    /// A count that is `default` if the key is absent, and none if it is `null`.
    pub fn count_or(&self, key: &str, default: Option<u32>) -> Result<Option<u32>> {
        if self.object.get(key).is_some() { self.count(key) } else { Ok(default) }
    }

    pub fn pair(&self, key: &str) -> Result<Option<[usize; 2]>> {
        self.optional(key, "two whole numbers above 0", |value| match value.as_array()?.as_slice() {
            [first, second] => Some([as_count(first)? as usize, as_count(second)? as usize]),
            _ => None,
        })
    }

    pub fn small_counts(&self, key: &str) -> Result<Option<Vec<u16>>> {
        self.optional(key, "a list of whole numbers from 0 to 65535", |value| {
            value.as_array()?.iter().map(|number| u16::try_from(number.as_u64()?).ok()).collect()
        })
    }

    pub fn number(&self, key: &str) -> Result<Option<f32>> {
        self.optional(key, "a number above 0", |value| {
            value.as_f64().map(|number| number as f32).filter(|number| number.is_finite() && *number > 0.0)
        })
    }

    /// What `read` finds under `key`, where 0 turns a feature off and so counts as absent.
    pub fn unless_zero<T>(&self, key: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<Option<T>> {
        if self.object[key].as_f64() == Some(0.0) { Ok(None) } else { read(self, key) }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.object.as_object().into_iter().flat_map(|object| object.keys().map(String::as_str))
    }

    /// What `read` finds under `key`, which must be there.
    pub fn required<'a, T>(&'a self, key: &str, read: fn(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.fault(format!("{}{key} is missing", self.prefix)))
    }

    /// Refuses a setting that changes the computation, unless it is absent or one of `supported`.
    pub fn allow_only(&self, key: &str, supported: &[Value]) -> Result<()> {
        let value = &self.object[key];
        let equal = |other: &Value| value == other || (value.is_number() && value.as_f64() == other.as_f64());
        if value.is_null() || supported.iter().any(equal) {
            return Ok(());
        }
        let choices: Vec<_> = supported.iter().map(Value::to_string).collect();
        Err(self.fault(format!("{}{key} is {value}; supported: {}", self.prefix, choices.join(", "))))
    }

    pub fn fault(&self, reason: impl Into<String>) -> Error {
        Error::format(&self.path, reason)
    }

    fn optional<'a, T>(
        &'a self,
        key: &str,
        wanted: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        match &self.object[key] {
            Value::Null => Ok(None),
            value => match read(value) {
                None => Err(self.fault(format!("{}{key} is {value}; it must be {wanted}", self.prefix))),
                found => Ok(found),
            },
        }
    }
}

fn as_count(value: &Value) -> Option<u32> {
    let number = value.as_f64().filter(|number| number.fract() == 0.0)?;
    (1.0..=MAX_COUNT as f64).contains(&number).then_some(number as u32)
}
