//! All that the CLI prints. Users' text cannot steer the terminal, and a closed pipe is no error.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::Value;

/// Prints a line. When the reader has left, the command goes on: `apply | head -1` applies everything.
pub fn print(text: impl Display) -> io::Result<()> {
    match writeln!(io::stdout().lock(), "{}", inert(&text.to_string(), "\n")) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// Prints a line on standard error.
pub fn warn(text: impl Display) {
    _ = writeln!(io::stderr().lock(), "{}", inert(&text.to_string(), "\n"));
}

/// For text that must stay on its line.
pub fn one_line(text: impl Display) -> String {
    inert(&text.to_string(), "")
}

/// Spells out control characters, and those that reorder text, as JSON and quoted YAML do.
fn inert(text: &str, keep: &str) -> String {
    let mut inert = String::with_capacity(text.len());
    for character in text.chars() {
        if steers(character) && !keep.contains(character) {
            inert += &format!("\\u{:04x}", u32::from(character));
        } else {
            inert.push(character);
        }
    }
    inert
}

fn steers(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn yaml(value: &Value) -> anyhow::Result<String> {
    let options = serde_saphyr::ser_options! { compact_list_indent: true, prefer_block_scalars: false };
    let mut text = serde_saphyr::to_string_with_options(value, options)?;
    if text.chars().any(|character| steers(character) && character != '\n') {
        // Escapes count only between double quotes, and JSON is YAML.
        text = serde_json::to_string_pretty(value)?;
    }
    Ok(text.trim_end().to_owned())
}

/// Columns as kubectl prints them. They only ever widen, so that later rows line up with earlier ones.
#[derive(Default)]
pub struct Columns(Vec<usize>);

impl Columns {
    pub fn lay_out(&mut self, rows: &[Vec<String>]) -> String {
        let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(one_line).collect()).collect();
        for row in &rows {
            self.0.resize(self.0.len().max(row.len()), 0);
            self.0.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
        }
        let pad = |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width + 3 - cell.chars().count());
        let line = |row: &Vec<String>| row.iter().zip(&self.0).map(pad).collect::<String>().trim_end().to_owned();
        rows.iter().map(line).collect::<Vec<_>>().join("\n")
    }
}

/// The first row is the heading.
pub fn table(rows: &[Vec<String>]) -> String {
    Columns::default().lay_out(rows)
}

/// Ends the process once nobody reads its output, for commands that would else run for ever.
pub fn exit_with_reader() {
    use rustix::event::{PollFd, PollFlags, poll};
    std::thread::spawn(|| {
        if poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None).is_ok() {
            std::process::exit(0);
        }
    });
}
