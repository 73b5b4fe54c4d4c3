//! The manual stays true: its reference is generated, its links lead somewhere, and its commands and manifests work.

use std::collections::{BTreeSet, VecDeque};
use std::fmt::Write;
use std::path::PathBuf;

use fairlead_proto::{DESCRIPTORS, KINDS, descriptors};
use fairlead_tests::{Stack, binary, repository, run};
use prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};

/// Fit for a table's cell.
fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    descriptors::comment(file, path).replace('|', "\\|")
}

/// Queues the messages that the type names.
fn type_of(field: &FieldDescriptor, named: &mut VecDeque<MessageDescriptor>) -> String {
    let single = match field.kind() {
        _ if field.is_map() => "map of strings".to_owned(),
        Kind::Message(message) if message.package_name() == "google.protobuf" => "time".to_owned(),
        Kind::Message(message) => {
            named.push_back(message.clone());
            format!("[{}](#{})", message.name(), message.name().to_lowercase())
        }
        Kind::String => "string".to_owned(),
        Kind::Bool => "boolean".to_owned(),
        Kind::Double | Kind::Float => "number".to_owned(),
        _ => "integer".to_owned(),
    };
    if field.is_list() { format!("list of {single}") } else { single }
}

fn reference() -> Result<String, std::fmt::Error> {
    let mut page = String::from(
        "# Reference\n\nEvery kind and call, generated from `proto/` by `make docs`. \
         Manifests have `apiVersion: fairlead.dev/v1`.\n",
    );
    let mut written = BTreeSet::new();
    for kind in KINDS.iter() {
        let about = comment(&kind.message.parent_file(), kind.message.path());
        let names: Vec<_> = kind.words().skip(1).map(|word| format!("`{word}`")).collect();
        writeln!(page, "\n## {}\n\n{about} In the CLI also {}.", kind.name(), names.join(", "))?;
        let mut named = VecDeque::from(["metadata", "spec", "status"].map(|part| kind.part(part)));
        while let Some(message) = named.pop_front() {
            if written.insert(message.name().to_owned()) {
                let file = message.parent_file();
                let about = Some(comment(&file, message.path())).filter(|it| !it.is_empty()).map(|it| it + "\n\n");
                writeln!(
                    page,
                    "\n### {}\n\n{}| Field | Type | |\n|---|---|---|",
                    message.name(),
                    about.unwrap_or_default()
                )?;
                for field in message.fields() {
                    let (name, about) = (field.json_name(), comment(&file, field.path()));
                    writeln!(page, "| `{name}` | {} | {about} |", type_of(&field, &mut named))?;
                }
            }
        }
    }

    page += "\n## Calls\n\n| `fairlead.v1.` | Least role | |\n|---|---|---|\n";
    for service in DESCRIPTORS.services().filter(|service| service.package_name() == "fairlead.v1") {
        for method in service.methods() {
            let role = descriptors::role(&method).as_str_name().trim_start_matches("ROLE_").to_lowercase();
            let about = comment(&service.parent_file(), method.path());
            writeln!(page, "| `{}/{}` | {role} | {about} |", service.name(), method.name())?;
        }
    }
    Ok(page)
}

fn pages() -> Vec<(PathBuf, String)> {
    let docs = std::fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|it| it == "md")).chain([repository("README.md")]);
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

/// The code blocks of one language.
fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

#[test]
fn the_reference_is_generated_from_the_protos() {
    let (file, page) = (repository("docs/reference.md"), reference().unwrap());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&file, &page).unwrap();
    }
    assert!(std::fs::read_to_string(file).unwrap() == page, "docs/reference.md is out of date: run `make docs`");
}

#[test]
fn every_link_leads_to_a_file_and_the_readme_lists_every_page() {
    let readme = page("README.md");
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.is_empty() && !target.contains("://")) {
            assert!(path.with_file_name(target).exists(), "{}: {target}", path.display());
        }
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(name == "README.md" || readme.contains(&format!("(docs/{name})")), "the README lacks {name}");
    }
}

#[tokio::test]
async fn every_command_and_flag_in_the_docs_exists() {
    let mut checked = 0;
    for (path, page) in pages() {
        let inline = page.split('`').skip(1).step_by(2).filter(|code| !code.contains('\n'));
        let commands =
            inline.chain(blocks(&page, "sh").flat_map(str::lines)).filter_map(|it| it.strip_prefix("fairlead "));
        for command in commands.collect::<BTreeSet<_>>() {
            let words: Vec<_> =
                command.split_whitespace().take_while(|word| !["--", "|", "#", ">"].contains(word)).collect();
            let mut help = String::new();
            for depth in 1..=words.len().min(2) {
                let mut asked = tokio::process::Command::new(binary("fairlead"));
                help = run(asked.arg("help").args(&words[..depth]), "").await.result().unwrap_or(help);
            }
            let placeholder = words[0].starts_with(|first: char| !first.is_ascii_lowercase());
            assert!(placeholder || !help.is_empty(), "{}: fairlead {command}", path.display());
            let flags = words.iter().filter_map(|word| word.trim_start_matches('[').strip_prefix("--"));
            for flag in flags.filter_map(|flag| flag.split(['=', '[', ']']).next()).filter(|_| !placeholder) {
                assert!(help.contains(&format!("--{flag}")), "{}: fairlead {command}", path.display());
            }
            checked += 1;
        }
    }
    assert!(checked > 20);
}

fn page(path: &str) -> String {
    std::fs::read_to_string(repository(path)).unwrap()
}

/// Runs lines as a reader would, in a folder that has the examples and the stack's `ca.crt`.
async fn shell(stack: &Stack, lines: &str) -> String {
    let (mut shell, command) = (tokio::process::Command::new("bash"), stack.command());
    shell.envs(command.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.env("FAIRLEAD_CONFIG", "contexts.json").env("no_proxy", "*").current_dir(stack.scratch());
    let (program, examples) = (binary("fairlead"), repository("examples"));
    let script = format!(
        r#"set -euo pipefail
        fairlead() {{ {program:?} "$@" </dev/null; }}
        eval "$(fairlead dev env)"
        ln -sf {examples:?} "$FAIRLEAD_CA" .
        {lines}"#
    );
    run(&mut shell, script).await.ok()
}

#[tokio::test]
async fn the_shell_examples_run() {
    let stack = Stack::start().await;
    shell(&stack, "fairlead apply --wait -f examples/quickstart.yaml").await;
    for (path, mention, result) in [
        ("README.md", "fairlead doctor", "took over"),
        ("docs/cli.md", "fairlead doctor", "No findings"),
        ("docs/api.md", "--oauth2-bearer", "198.18.9.0/24"),
        ("docs/access.md", "fairlead project create", "shop"),
    ] {
        let page = page(path);
        let printed = shell(&stack, blocks(&page, "sh").find(|block| block.contains(mention)).unwrap()).await;
        assert!(printed.contains(result) && !printed.contains(r#""error""#), "{path}: {printed}");
    }
}

#[tokio::test]
async fn the_console_examples_print_what_they_show() {
    let stack = Stack::start().await;
    for page in ["docs/addresses.md", "docs/firewalls.md"].map(page) {
        stack.apply_ready(blocks(&page, "yaml").next().unwrap()).await;
        for exchange in blocks(&page, "console").flat_map(|block| block.split("$ ").skip(1)) {
            let (command, shown) = exchange.split_once('\n').unwrap();
            let printed = shell(&stack, &format!("{command} 2>&1")).await;
            let printed: Vec<_> = printed.lines().map(str::trim_end).collect();
            assert!(shown.is_empty() || shown.lines().eq(printed.iter().copied()), "{command}: {printed:#?}");
        }
    }
}

#[test]
fn every_manifest_in_the_docs_has_known_fields() {
    let (pages, mut checked) = (pages(), 0);
    let documents = pages.iter().flat_map(|(_, page)| blocks(page, "yaml")).flat_map(|block| block.split("---\n"));
    for document in documents.filter(|document| document.starts_with("apiVersion: fairlead.dev/")) {
        let read = fairlead_proto::manifest::read(&serde_saphyr::from_str(document).unwrap());
        assert!(read.is_ok(), "{document}{:?}", read.err());
        checked += 1;
    }
    assert!(checked > 5);
}
