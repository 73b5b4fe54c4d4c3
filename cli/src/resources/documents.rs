//! Reads all the manifests that a command was given, before any of them is acted on.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use fairlead_proto::{AnyResource, KindInfo, manifest};
use serde_json::Value;

use super::{fail_if_any, title, yaml};

const MAX_FILE_BYTES: u64 = 32 << 20;

pub struct Document {
    /// The file, line and document number.
    pub place: String,
    pub kind: &'static KindInfo,
    pub resource: AnyResource,
}

impl Document {
    pub fn name(&self) -> &str {
        &self.resource.metadata.name
    }

    pub fn title(&self) -> String {
        title(self.kind, self.name())
    }

    pub fn blame(&self, problem: impl std::fmt::Display) -> String {
        format!("{} ({}): {problem}", self.place, self.title())
    }
}

/// The documents in stages, each of which names only resources of earlier ones. A stage keeps the files' order.
pub fn read(paths: &[PathBuf], refusal: &str) -> anyhow::Result<Vec<Vec<Document>>> {
    let (mut documents, mut problems) = (Vec::new(), Vec::new());
    for path in paths {
        for file in files(path).with_context(|| format!("cannot read {}", path.display()))? {
            let name = if file == Path::new("-") { "standard input".into() } else { file.display().to_string() };
            let (text, before) = (text(&file).with_context(|| format!("cannot read {name}"))?, problems.len());
            for document in parse(&name, &text) {
                match document {
                    Ok(document) => documents.push(document),
                    Err(problem) => problems.push(problem),
                }
            }
            // Text copied from a web page has them, and they look like spaces in every error.
            if let Some(line) = text.lines().position(|it| it.contains('\u{a0}')).filter(|_| problems.len() > before) {
                problems.insert(before, format!("{name}:{}: a no-break space (U+00A0) is no space to YAML", line + 1));
            }
        }
    }
    let mut seen = HashMap::new();
    for document in &documents {
        if let Some(first) = seen.insert(document.title(), &document.place) {
            problems.push(document.blame(format_args!("metadata.name: the same resource is also at {first}")));
        }
    }
    fail_if_any(&problems, refusal)?;
    ensure!(!documents.is_empty(), "{refusal}: found no manifest");

    let (mut stages, mut ranks) = (Vec::<Vec<_>>::new(), HashMap::new());
    for document in documents {
        let rank = *ranks.entry(document.kind.name()).or_insert_with(|| document.kind.rank());
        stages.resize_with(stages.len().max(rank + 1), Vec::new);
        stages[rank].push(document);
    }
    Ok(stages)
}

fn files(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let hidden = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let extension = file.extension().unwrap_or_default();
        !hidden && file.is_file() && ["yaml", "yml", "json"].iter().any(|it| extension.eq_ignore_ascii_case(it))
    });
    files.sort();
    ensure!(!files.is_empty(), "it has no .yaml, .yml or .json file");
    Ok(files)
}

fn text(file: &Path) -> anyhow::Result<String> {
    let source: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "it is not UTF-8 text");
    Ok(text.into_owned())
}

fn parse(file: &str, text: &str) -> Vec<Result<Document, String>> {
    let mut documents = Vec::new();
    for (parsed, number) in yaml::documents(text).into_iter().zip(1..) {
        match parsed {
            Err(problem) => documents.push(Err(format!("{file}, document {number}: {problem}"))),
            Ok((line, value)) => {
                let place = format!("{file}:{line}, document {number}");
                match items(&value) {
                    None => documents.push(document(place, &value)),
                    Some(items) => documents.extend(
                        items.iter().zip(1..).map(|(item, number)| document(format!("{place}, item {number}"), item)),
                    ),
                }
            }
        }
    }
    documents
}

/// The members of a list, as `get` and kubectl print one.
fn items(value: &Value) -> Option<&Vec<Value>> {
    let is_list = value["kind"].as_str().is_none_or(|kind| kind.ends_with("List"));
    value.as_array().or(value["items"].as_array().filter(|_| is_list))
}

fn document(place: String, value: &Value) -> Result<Document, String> {
    let (kind, resource) = manifest::read(value).map_err(|error| format!("{place}: {error}"))?;
    let document = Document { place, kind, resource };
    if !kind.writable {
        return Err(document.blame(format_args!("kind: only Fairlead itself makes a {}", kind.name())));
    }
    Ok(document)
}
