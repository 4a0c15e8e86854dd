//! Debian packages, written directly so that a publisher needs no dpkg.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use cloudtaser_host::program::run;
use cloudtaser_host::stamp::Stamp;
use cloudtaser_images::Architecture;
use cloudtaser_install::Part;
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::as_text;
use crate::man_pages::{self, ManPage, PORT_SETTINGS, RELAY_SETTINGS};

const SERVICE_SCRIPTS: [(&str, &str); 4] = [
    ("preinst", include_str!("../../deb/service/preinst")),
    ("postinst", include_str!("../../deb/service/postinst")),
    ("prerm", include_str!("../../deb/service/prerm")),
    ("postrm", include_str!("../../deb/service/postrm")),
];
const AGENT_SCRIPTS: [(&str, &str); 3] = [
    ("postinst", include_str!("../../deb/agent/postinst")),
    ("prerm", include_str!("../../deb/agent/prerm")),
    ("postrm", include_str!("../../deb/agent/postrm")),
];

/// A file in one of a package's two archives.
#[derive(Clone)]
struct Member {
    path: String,
    mode: u32,
    content: Vec<u8>,
}

pub struct Package {
    pub name: &'static str,
    description: &'static str,
    depends: String,
    /// What dpkg runs, by name.
    scripts: &'static [(&'static str, &'static str)],
    /// All but the program and its licence.
    files: Vec<Member>,
}

/// `programs` is the folder of the built programs, which write their own man pages.
pub fn packages(programs: &Path) -> Result<[Package; 4]> {
    let mut port = service_package(
        Part::Port,
        "delivers secrets from a store to CloudTaser clusters",
        programs,
    )?;
    port.depends += ", cloudtaser-cli";
    port.files.push(Member::man_page(PORT_SETTINGS.render()?)?);
    let mut relay = service_package(
        Part::Relay,
        "carries encrypted streams between CloudTaser Ports and clusters",
        programs,
    )?;
    relay
        .files
        .push(Member::man_page(RELAY_SETTINGS.render()?)?);
    Ok([
        cli_package(programs)?,
        port,
        relay,
        agent_package(programs)?,
    ])
}

fn cli_package(programs: &Path) -> Result<Package> {
    let name = "cloudtaser-cli";
    let program = programs.join(name);
    let mut files = man_pages_of(&program)?;
    for (shell, place) in [
        ("bash", "bash-completion/completions/cloudtaser-cli"),
        ("fish", "fish/vendor_completions.d/cloudtaser-cli.fish"),
        ("zsh", "zsh/vendor-completions/_cloudtaser-cli"),
    ] {
        let script = run(&[as_text(&program)?, "completions", shell], "")?;
        files.push(Member::plain(
            format!("usr/share/{place}"),
            script.as_bytes(),
        ));
    }
    Ok(Package {
        name,
        description: "sets up and inspects CloudTaser",
        depends: "libc6 (>= 2.28)".into(),
        scripts: &[],
        files,
    })
}

fn service_package(part: Part, description: &'static str, programs: &Path) -> Result<Package> {
    let name = part.service().name;
    let mut files = man_pages_of(&programs.join(name))?;
    files.push(Member::unit(name, part.unit()));
    files.push(Member::plain(
        format!("usr/lib/sysusers.d/{name}.conf"),
        part.sysusers(),
    ));
    Ok(Package {
        name,
        description,
        depends: "libc6 (>= 2.28), systemd (>= 247)".into(),
        scripts: &SERVICE_SCRIPTS,
        files,
    })
}

fn agent_package(programs: &Path) -> Result<Package> {
    let name = "cloudtaser-node-agent";
    let mut files = man_pages_of(&programs.join(name))?;
    files.push(Member::unit(
        name,
        include_str!("../../../systemd/cloudtaser-node-agent.service"),
    ));
    Ok(Package {
        name,
        description: "keeps other processes out of those that hold CloudTaser's secrets",
        depends: format!(
            "libc6 (>= {}), libelf1, zlib1g, systemd (>= 247)",
            crate::own_glibc()?
        ),
        scripts: &AGENT_SCRIPTS,
        files,
    })
}

fn man_pages_of(program: &Path) -> Result<Vec<Member>> {
    man_pages::of_commands(program)?
        .into_iter()
        .map(Member::man_page)
        .collect()
}

impl Member {
    fn plain(path: String, content: impl Into<Vec<u8>>) -> Self {
        Self {
            path,
            mode: 0o644,
            content: content.into(),
        }
    }

    fn executable(path: String, content: impl Into<Vec<u8>>) -> Self {
        Self {
            mode: 0o755,
            ..Self::plain(path, content)
        }
    }

    fn unit(name: &str, content: &str) -> Self {
        Self::plain(format!("usr/lib/systemd/system/{name}.service"), content)
    }

    fn man_page(ManPage { file_name, roff }: ManPage) -> Result<Self> {
        let section = file_name.rsplit('.').next().unwrap_or_default();
        let mut packed = GzEncoder::new(Vec::new(), Compression::best());
        packed.write_all(&roff)?;
        Ok(Self::plain(
            format!("usr/share/man/man{section}/{file_name}.gz"),
            packed.finish()?,
        ))
    }
}

impl Package {
    pub fn write(
        &self,
        program: &[u8],
        architecture: Architecture,
        stamp: &Stamp,
        folder: &Path,
    ) -> Result<()> {
        let Self {
            name,
            description,
            depends,
            ..
        } = self;
        let Stamp { version, url, .. } = stamp;
        let mut files = self.files.clone();
        files.push(Member::executable(format!("usr/bin/{name}"), program));
        files.push(Member::plain(
            format!("usr/share/doc/{name}/copyright"),
            include_bytes!("../../../LICENSE"),
        ));
        files.sort_by(|one, other| one.path.cmp(&other.path));

        let architecture = architecture.name();
        let kilobytes: usize = files
            .iter()
            .map(|file| file.content.len().div_ceil(1024))
            .sum();
        let fields = format!(
            "Package: {name}\nVersion: {version}\nArchitecture: {architecture}\nMaintainer: the publisher of {url}\n\
             Installed-Size: {kilobytes}\nDepends: libgcc-s1, {depends}\nSection: admin\nPriority: optional\n\
             Homepage: {url}\nDescription: {description}\n"
        );
        let mut control = vec![Member::plain("control".into(), fields)];
        for (script_name, script) in self.scripts {
            control.push(Member::executable(script_name.to_string(), *script));
        }

        let file = File::create(folder.join(format!("{name}_{version}_{architecture}.deb")))?;
        let mut package = ar::Builder::new(file);
        for (member_name, content) in [
            ("debian-binary", b"2.0\n".to_vec()),
            ("control.tar.gz", archive(&control)?),
            ("data.tar.gz", archive(&files)?),
        ] {
            let mut header = ar::Header::new(member_name.into(), content.len() as u64);
            header.set_mode(0o100644);
            package.append(&header, content.as_slice())?;
        }
        Ok(())
    }
}

fn archive(members: &[Member]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    // dpkg makes no folder that the archive does not list.
    let folders: BTreeSet<&Path> = members
        .iter()
        .flat_map(|member| Path::new(&member.path).ancestors().skip(1))
        .filter(|folder| !folder.as_os_str().is_empty())
        .collect();
    for folder in folders {
        let mut header = header_for_root(tar::EntryType::Directory, 0o755, 0);
        archive.append_data(&mut header, folder, std::io::empty())?;
    }
    for Member {
        path,
        mode,
        content,
    } in members
    {
        let mut header = header_for_root(tar::EntryType::Regular, *mode, content.len());
        archive.append_data(&mut header, path, content.as_slice())?;
    }
    Ok(archive.into_inner()?.finish()?)
}

fn header_for_root(kind: tar::EntryType, mode: u32, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_size(size as u64);
    header
}
