//! Reads YAML and JSON into values without losing how a scalar was spelled.
//!
//! YAML guesses a type from the spelling, so `no`, `1.10` and `010` would become false, 1.1 and 8 or 10.
//! Here they stay text, and the field's type decides.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{NonFiniteFloatPolicy, Spanned};

/// Bounds what a file expands to through its aliases, far above what its size limit lets anyone write out.
const MAX_NODES: usize = 10_000_000;

/// Each document that is not empty, with its first line. Nothing follows an error.
pub fn documents(text: &str) -> Vec<Result<(u64, Value), String>> {
    let text = separate_json(text).unwrap_or_else(|| text.to_owned());
    let source: Vec<char> = text.chars().collect();
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_documents: MAX_NODES, max_events: 2 * MAX_NODES, max_nodes: MAX_NODES,
            max_aliases: MAX_NODES, max_anchors: MAX_NODES, max_merge_keys: MAX_NODES,
            enforce_alias_anchor_ratio: false,
        },
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        reject_unsupported_tags: true,
        with_snippet: false,
    };
    let mut documents = Vec::new();
    for document in serde_saphyr::read_with_options::<_, Spanned<Node>>(&mut text.as_bytes(), options) {
        let document = document.map(|node| (node.defined.line(), value(node, &source)));
        documents.push(document.map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter)));
        if documents.last().is_some_and(Result::is_err) {
            break;
        }
    }
    documents
}

/// Makes a YAML stream of JSON values that follow each other, as jq and `get --watch` print them.
fn separate_json(text: &str) -> Option<String> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut stream, mut start) = (String::new(), 0);
    while let Some(value) = values.next() {
        value.ok()?;
        let (piece, end) = (&text[start..values.byte_offset()], values.byte_offset());
        let lines = piece[..piece.len() - piece.trim_start().len()].matches('\n').count();
        stream += &format!("{}--- {}", "\n".repeat(lines.max(start.min(1))), piece.trim_start());
        start = end;
    }
    Some(stream)
}

enum Node {
    /// Null, or text.
    Certain(Value),
    /// What YAML took for a number or a truth value.
    Guessed(Value),
    List(Vec<Spanned<Node>>),
    Mapping(Vec<(String, Spanned<Node>)>),
}

fn value(node: Spanned<Node>, source: &[char]) -> Value {
    match node.value {
        Node::Certain(value) => value,
        Node::Guessed(guess) => {
            let span = node.defined.span();
            let spelling: String = source.iter().skip(span.offset() as usize).take(span.len() as usize).collect();
            let faithful = !guess.is_f64() && guess.to_string().as_str() == spelling;
            if faithful { guess } else { spelling.into() }
        }
        Node::List(items) => items.into_iter().map(|item| value(item, source)).collect(),
        Node::Mapping(entries) => entries.into_iter().map(|(key, node)| (key, value(node, source))).collect(),
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Certain(Value::Null))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Certain(text.into()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Guessed(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Guessed(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::Guessed(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::Guessed(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let entries: Vec<(String, _)> =
            std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>()?;
        // To YAML, `1` and `"1"` are different keys.
        let mut keys = std::collections::HashSet::new();
        if let Some((key, _)) = entries.iter().find(|(key, _)| !keys.insert(key)) {
            return Err(serde::de::Error::custom(format!("duplicate mapping key: {key}")));
        }
        Ok(Node::Mapping(entries))
    }
}
