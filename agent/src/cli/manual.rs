//! Man pages and shell completions, from the same definitions as `--help`.

use std::io::{self, Write};
use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_complete::env::Shells;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use super::stdout::write_out;
use super::{Cli, Failure, Result, complete};
use crate::util::text::reason;

const SEE_ALSO: &str = "holdover(1). The manual is in /usr/share/doc/holdover, and the config in /etc/holdover/config.toml.";

/// From `fpath`, zsh runs the script in place of the first completion.
const ZSH_AUTOLOAD: &str = "[[ $funcstack[1] != _holdover ]] || _clap_dynamic_completer_holdover\n";

pub fn completions(shell: Shell) -> Result {
    let mut script = Vec::new();
    if let Some(completer) = Shells::builtins().completer(&shell.to_string()) {
        completer.write_registration(
            complete::VARIABLE,
            "holdover",
            "holdover",
            "holdover",
            &mut script,
        )?;
    }
    if shell == Shell::Zsh {
        script.extend(ZSH_AUTOLOAD.bytes());
    }
    write_out(script)
}

pub fn pages(dir: &Path) -> Result {
    let mut top = Cli::command().disable_help_subcommand(true);
    top.build();
    let failed =
        |error| Failure::refused(format!("cannot write in {}: {}", dir.display(), reason(&error)));
    std::fs::create_dir_all(dir).map_err(failed)?;
    for command in top.get_subcommands().filter(|command| !command.is_hide_set()).chain([&top]) {
        page(command, dir).map_err(failed)?;
    }
    Ok(())
}

fn page(command: &Command, dir: &Path) -> io::Result<()> {
    let source = concat!("holdover ", env!("CARGO_PKG_VERSION"));
    let man = Man::new(command.clone()).source(source).manual("holdover");
    let page = &mut std::fs::File::create(dir.join(man.get_filename()))?;
    man.render_title(page)?;
    man.render_name_section(page)?;
    man.render_synopsis_section(page)?;
    man.render_description_section(page)?;
    man.render_options_section(page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(page)?;
    }
    // The generator would run the examples' lines together.
    let mut rest = Roff::new();
    rest.control("SH", ["EXAMPLES"]);
    for line in command.get_after_help().map(ToString::to_string).unwrap_or_default().lines() {
        if line.starts_with(' ') {
            rest.control("nf", []).text([roman(line)]).control("fi", []);
        } else if !matches!(line, "Example:" | "Examples:") {
            rest.text([roman(line)]);
        }
    }
    page.write_all(rest.control("SH", ["SEE ALSO"]).text([roman(SEE_ALSO)]).to_roff().as_bytes())
}
