//! Labels and selectors, with the syntax and meaning that Kubernetes gives them.

use std::collections::BTreeMap;

use crate::{Error, Result, fields};

pub type Labels = BTreeMap<String, String>;

const MAX_LABELS: usize = 256;
const MAX_SELECTOR_BYTES: usize = 4096;

pub fn validate(field: &str, labels: &Labels) -> Result<()> {
    fields::at_most(field, labels.len(), MAX_LABELS)?;
    for (key, value) in labels {
        validate_key(field, key)?;
        if !value.is_empty() && !is_word(value) {
            return Err(Error::invalid(format!("{field}.{key}"), format!("{value:?} is not a label value: {WORD}")));
        }
    }
    Ok(())
}

pub fn validate_key(field: &str, key: &str) -> Result<()> {
    let valid = match key.split_once('/') {
        Some((prefix, word)) => fields::name(field, prefix).is_ok() && is_word(word),
        None => is_word(key),
    };
    if !valid {
        return Err(Error::invalid(field, format!("{key:?} is not a label key: after an optional DOMAIN/, {WORD}")));
    }
    Ok(())
}

const WORD: &str = "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

fn is_word(text: &str) -> bool {
    let bytes = text.as_bytes();
    bytes.len() <= 63
        && bytes.first().is_some_and(u8::is_ascii_alphanumeric)
        && bytes.last().is_some_and(u8::is_ascii_alphanumeric)
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Requirement {
    pub key: String,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    In(Vec<String>),
    /// Also met when the label is absent.
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    Gt(i64),
    Lt(i64),
}

impl Requirement {
    pub fn matches(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match &self.test {
            Test::In(values) => value.is_some_and(|value| values.contains(value)),
            Test::NotIn(values) => !value.is_some_and(|value| values.contains(value)),
            Test::Exists => value.is_some(),
            Test::DoesNotExist => value.is_none(),
            Test::Gt(bound) => number().is_some_and(|number| number > *bound),
            Test::Lt(bound) => number().is_some_and(|number| number < *bound),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let one = |value: &str| Some(value.trim()).filter(|it| it.is_empty() || is_word(it)).map(str::to_owned);
        let (key, test) = if let Some((head, values)) = text.strip_suffix(')').and_then(|it| it.split_once('(')) {
            let values = values.split(',').map(one).collect::<Option<_>>()?;
            match head.trim().rsplit_once(' ')? {
                (key, "in") => (key, Test::In(values)),
                (key, "notin") => (key, Test::NotIn(values)),
                _ => return None,
            }
        } else if let Some((key, value)) = text.split_once("!=") {
            (key, Test::NotIn(vec![one(value)?]))
        } else if let Some((key, value)) = text.split_once("==").or_else(|| text.split_once('=')) {
            (key, Test::In(vec![one(value)?]))
        } else if let Some((key, bound)) = text.split_once('>') {
            (key, Test::Gt(bound.trim().parse().ok()?))
        } else if let Some((key, bound)) = text.split_once('<') {
            (key, Test::Lt(bound.trim().parse().ok()?))
        } else if let Some(key) = text.strip_prefix('!') {
            (key, Test::DoesNotExist)
        } else {
            (text, Test::Exists)
        };
        validate_key("", key.trim()).ok()?;
        Some(Self { key: key.trim().to_owned(), test })
    }
}

/// Requirements that must all be met. An empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(pub Vec<Requirement>);

impl Selector {
    pub fn parse(text: &str) -> Result<Self> {
        fields::at_most("selector", text.len(), MAX_SELECTOR_BYTES)?;
        let mut in_list = false;
        let parts = text.split(|character| {
            in_list = (in_list || character == '(') && character != ')';
            character == ',' && !in_list
        });
        let read = |part: &str| {
            Requirement::parse(part).ok_or_else(|| {
                Error::invalid(
                    "selector",
                    format!("{part:?} is not like a=b, a!=b, a, !a, a in (b,c) or a notin (b,c)"),
                )
            })
        };
        parts.map(str::trim).filter(|part| !part.is_empty()).map(read).collect::<Result<_>>().map(Self)
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_mean_what_they_mean_in_kubernetes() {
        let labels = Labels::from([("app".into(), "web".into()), ("example.com/cores".into(), "8".into())]);
        for (text, matches) in [
            ("", true),
            ("app=web", true),
            ("app == web, !tier", true),
            ("app in (db, web),example.com/cores>4", true),
            ("tier!=db,tier notin (a,b)", true),
            ("app notin (web)", false),
            ("app,tier", false),
            ("example.com/cores<8", false),
            ("app>1", false),
        ] {
            assert_eq!(Selector::parse(text).unwrap().matches(&labels), matches, "{text}");
        }
    }

    #[test]
    fn a_selector_that_cannot_be_read_is_refused() {
        for text in ["app in (a", "=web", "app=a b", "app within (a)", "app>x"] {
            assert_eq!(Selector::parse(text).unwrap_err().field, "selector", "{text}");
        }
    }
}
