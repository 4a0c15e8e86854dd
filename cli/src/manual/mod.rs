//! Help, completions, man pages and the reference, all from the one definition of the commands.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Arg, Command, CommandFactory};
use cloudtaser_host::say;

const PROGRAM: &str = "cloudtaser-cli";
/// A command shows those that start with its own words, and a group of commands the first of them.
const EXAMPLES: &str = include_str!("examples.txt");

pub fn command() -> Command {
    with_examples(crate::Arguments::command(), &[])
}

/// `words` lead from the program to `command`.
fn with_examples(command: Command, words: &[String]) -> Command {
    let matching = EXAMPLES
        .lines()
        .filter(|line| line.split(' ').take(words.len()).eq(words));
    let limit = if command.has_subcommands() {
        1
    } else {
        usize::MAX
    };
    let lines: String = matching
        .take(limit)
        .map(|line| format!("\n  {PROGRAM} {line}"))
        .collect();
    command
        .after_help(format!("Example:{lines}"))
        .mut_subcommands(|subcommand| {
            let words = [words, &[subcommand.get_name().to_owned()]].concat();
            with_examples(subcommand, &words)
        })
}

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), PROGRAM, &mut script);
    // For bash, clap_complete 4.6 spells a hyphen in the program's name in two ways, and so matches no command.
    say!(
        "{}",
        String::from_utf8(script)?
            .replace("cloudtaser__subcmd__cli", "cloudtaser__cli")
            .trim_end()
    );
    Ok(())
}

pub fn write(man_pages: Option<PathBuf>) -> Result<()> {
    match man_pages {
        Some(folder) => clap_mangen::generate_to(command(), folder)?,
        None => say!("{}", reference()?.trim_end()),
    }
    Ok(())
}

fn reference() -> Result<String> {
    let mut text = format!(
        "# Commands\n\n`{PROGRAM} manual` prints this page, and a test compares the two. A command exits with 1 on a \
         failure, and with 2 on\nwrong arguments. The options of `source` and of `target` hold for each of their commands.\n"
    );
    for side in command().get_subcommands() {
        describe(&mut text, side, "")?;
    }
    Ok(text)
}

/// Appends the command and those under it. `prefix` has the words before its name.
fn describe(text: &mut String, command: &Command, prefix: &str) -> Result<()> {
    if command.is_hide_set() {
        return Ok(());
    }
    let name = format!("{prefix}{}", command.get_name());
    let is_group = command.is_subcommand_required_set();
    let arguments: Vec<&Arg> = command
        .get_arguments()
        .filter(|argument| !argument.is_hide_set())
        .collect();
    if !is_group || !arguments.is_empty() {
        let level = if prefix.is_empty() { "##" } else { "###" };
        let about = command.get_about().unwrap_or_default();
        write!(text, "\n{level} {name}\n\n{about}.\n")?;
    }
    if !is_group && let Some(examples) = command.get_after_help() {
        let examples = examples
            .to_string()
            .replace("Example:", "")
            .replace("\n  ", "\n");
        write!(text, "\n```sh{examples}\n```\n")?;
    }
    if !arguments.is_empty() {
        text.push_str("\n| Argument | Meaning |\n|---|---|\n");
        for argument in arguments {
            writeln!(text, "| `{}` | {} |", spelling(argument), meaning(argument))?;
        }
    }
    for subcommand in command.get_subcommands() {
        describe(text, subcommand, &format!("{name} "))?;
    }
    Ok(())
}

fn spelling(argument: &Arg) -> String {
    let mut words = Vec::new();
    if let Some(letter) = argument.get_short() {
        words.push(format!("-{letter},"));
    }
    if let Some(long) = argument.get_long() {
        words.push(format!("--{long}"));
    }
    if argument.get_action().takes_values()
        && let Some([value_name, ..]) = argument.get_value_names()
    {
        words.push(value_name.to_string());
    }
    words.join(" ")
}

/// As the text of a Markdown table's cell.
fn meaning(argument: &Arg) -> String {
    let mut notes = Vec::new();
    if let Some(help) = argument.get_help() {
        notes.push(help.to_string());
    }
    let choices = argument.get_possible_values();
    if argument.get_action().takes_values() && !choices.is_empty() {
        let names: Vec<&str> = choices.iter().map(|choice| choice.get_name()).collect();
        notes.push(format!("[one of: {}]", names.join(", ")));
    }
    if let Some(variable) = argument.get_env() {
        notes.push(format!("[or: {}]", variable.display()));
    }
    if let Some(default) = argument.get_default_values().first() {
        notes.push(format!("[default: {}]", default.display()));
    }
    notes
        .join(" ")
        .replace('|', r"\|")
        .replace('<', r"\<")
        .replace('*', r"\*")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_is_that_of_the_code() {
        let is_current = include_str!("../../../docs/reference/cli.md") == reference().unwrap();
        assert!(
            is_current,
            "run: target/debug/cloudtaser-cli manual > docs/reference/cli.md"
        );
    }

    #[test]
    fn every_command_has_an_example_that_parses() {
        for line in EXAMPLES.lines() {
            let words = shlex::split(line)
                .unwrap()
                .into_iter()
                .take_while(|word| word != "|" && word != ">");
            command()
                .try_get_matches_from([PROGRAM.into()].into_iter().chain(words))
                .unwrap();
        }
        let mut left = vec![command()];
        while let Some(command) = left.pop() {
            assert!(
                command
                    .get_after_help()
                    .unwrap()
                    .to_string()
                    .contains(PROGRAM),
                "{}",
                command.get_name()
            );
            left.extend(
                command
                    .get_subcommands()
                    .filter(|subcommand| !subcommand.is_hide_set())
                    .cloned(),
            );
        }
    }
}
