//! `scripts/lab`

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::{note, say};
use cloudtaser_rig::lab::{FOLDER_VARIABLE, Kind, Lab, Part, supervisor};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start the store, Port, relay and node, install the chart, and introduce the cluster as `lab`
    Up {
        /// Add a second node under qemu, labelled rig=guest, and run the agent there
        #[arg(long)]
        guest: bool,
    },
    /// Run a command as root on the guest node
    #[command(disable_help_flag = true)]
    Node {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run a command in the lab, with kubectl, helm, bao and cloudtaser-cli set up
    #[command(disable_help_flag = true)]
    Run {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Stop a part. The store keeps its data
    Stop { part: Part },
    /// Start a part again
    Start { part: Part },
    /// Print a part's log
    Logs { part: Part },
    /// End everything, and delete the lab's data
    Down,
    #[command(hide = true)]
    IsUp,
    /// The process inside the lab's namespaces
    #[command(hide = true)]
    Supervise {
        folder: PathBuf,
        #[arg(long)]
        bare: bool,
        #[arg(long, value_name = "BOOT_OPTIONS")]
        guest: Option<Option<String>>,
    },
}

pub fn run(command: Command) -> Result<u8> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the lab needs root. `scripts/demo` does not"
    );
    if let Command::Supervise {
        folder,
        bare,
        guest,
    } = command
    {
        return supervisor::run(
            &folder,
            &guest.map_or(if bare { Kind::Bare } else { Kind::Plain }, Kind::Guest),
        )
        .map(|()| 0);
    }
    let lab = Lab::of_kind(
        folder()?,
        if matches!(command, Command::Up { guest: true }) {
            Kind::Guest(None)
        } else {
            Kind::Plain
        },
    );
    match command {
        Command::Up { guest } => {
            if !lab.is_up() {
                note!("Starting the lab in {}", lab.folder.display());
                lab.start_detached()?;
            }
            lab.wait_until_ready()?;
            guest.then(|| lab.guest_folder()).transpose()?;
            note!("The lab is up. Try: scripts/lab run kubectl get cloudtaserlinks");
        }
        Command::Run { command } => return Err(lab.command(&command)?.exec().into()),
        Command::Node { command } => return Err(lab.guest_command(&command)?.exec().into()),
        Command::Stop { part } => lab.stop(part)?,
        Command::Start { part } => lab.start(part)?,
        Command::Logs { part } => say!("{}", lab.log(part)?.trim_end()),
        Command::Down => lab.down()?,
        Command::IsUp | Command::Supervise { .. } => return Ok(u8::from(!lab.is_up())),
    }
    Ok(0)
}

fn folder() -> Result<PathBuf> {
    let default = || Some(env::home_dir()?.join(".local/state/cloudtaser-lab"));
    let folder = env::var_os(FOLDER_VARIABLE)
        .map(PathBuf::from)
        .or_else(default);
    Ok(std::path::absolute(folder.with_context(|| {
        format!("set {FOLDER_VARIABLE} to a folder")
    })?)?)
}
