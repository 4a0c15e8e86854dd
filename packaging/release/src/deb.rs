//! Debian packages, written directly so that a publisher needs no dpkg.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use cloudtaser_host::service::run;
use cloudtaser_host::stamp::Stamp;
use cloudtaser_install::Part;
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::cluster::text;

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

/// A path, a mode and the content.
type Member<'a> = (String, u32, &'a [u8]);

#[derive(Default)]
pub struct Package {
    pub name: &'static str,
    description: &'static str,
    needs: String,
    unit: Option<&'static str>,
    sysusers: Option<&'static str>,
    scripts: &'static [(&'static str, &'static str)],
    /// By their path under /usr/share.
    shared_files: Vec<(String, Vec<u8>)>,
}

pub fn packages(cli: &Path) -> Result<[Package; 4]> {
    let service = |part: Part, description, more| Package {
        name: part.service().name,
        description,
        needs: format!("libc6 (>= 2.28), systemd (>= 247){more}"),
        unit: Some(part.unit()),
        sysusers: Some(part.sysusers()),
        scripts: &SERVICE_SCRIPTS,
        ..Package::default()
    };
    Ok([
        Package {
            name: "cloudtaser-cli",
            description: "sets up and inspects CloudTaser",
            needs: "libc6 (>= 2.28)".into(),
            shared_files: manual_and_completions(text(cli)?)?,
            ..Package::default()
        },
        service(
            Part::Port,
            "delivers secrets from a store to CloudTaser clusters",
            ", cloudtaser-cli",
        ),
        service(
            Part::Relay,
            "carries encrypted streams between CloudTaser Ports and clusters",
            "",
        ),
        Package {
            name: "cloudtaser-node-agent",
            description: "keeps other processes out of those that hold CloudTaser's secrets",
            needs: format!(
                "libc6 (>= {}), libelf1, zlib1g, systemd (>= 247)",
                crate::own_glibc()?
            ),
            unit: Some(include_str!(
                "../../../systemd/cloudtaser-node-agent.service"
            )),
            scripts: &AGENT_SCRIPTS,
            ..Package::default()
        },
    ])
}

fn manual_and_completions(cli: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let (pages, mut files) = (tempfile::tempdir()?, Vec::new());
    run(&[cli, "manual", "--man-pages", text(pages.path())?], "")?;
    for entry in fs::read_dir(&pages)? {
        let (entry, mut packed) = (entry?, GzEncoder::new(Vec::new(), Compression::best()));
        packed.write_all(&fs::read(entry.path())?)?;
        files.push((
            format!("man/man1/{}.gz", entry.file_name().display()),
            packed.finish()?,
        ));
    }
    for (shell, place) in [
        ("bash", "bash-completion/completions/cloudtaser-cli"),
        ("fish", "fish/vendor_completions.d/cloudtaser-cli.fish"),
        ("zsh", "zsh/vendor-completions/_cloudtaser-cli"),
    ] {
        files.push((
            place.into(),
            run(&[cli, "completions", shell], "")?.as_bytes().into(),
        ));
    }
    files.sort();
    Ok(files)
}

impl Package {
    pub fn write(&self, program: &[u8], stamp: &Stamp, folder: &Path) -> Result<()> {
        let (
            Self {
                name,
                description,
                needs,
                unit,
                sysusers,
                scripts,
                shared_files,
            },
            Stamp { version, url, .. },
        ) = (self, stamp);
        let mut files: Vec<Member<'_>> = vec![
            (format!("usr/bin/{name}"), 0o755, program),
            (
                format!("usr/share/doc/{name}/copyright"),
                0o644,
                include_bytes!("../../../LICENSE"),
            ),
        ];
        files.extend(unit.map(|it| {
            (
                format!("usr/lib/systemd/system/{name}.service"),
                0o644,
                it.as_bytes(),
            )
        }));
        files.extend(sysusers.map(|it| {
            (
                format!("usr/lib/sysusers.d/{name}.conf"),
                0o644,
                it.as_bytes(),
            )
        }));
        files.extend(
            shared_files
                .iter()
                .map(|(path, it)| (format!("usr/share/{path}"), 0o644, it.as_slice())),
        );
        let mut control: Vec<Member<'_>> = scripts
            .iter()
            .map(|(name, it)| (name.to_string(), 0o755, it.as_bytes()))
            .collect();
        let architecture = cloudtaser_images::host_platform().replace("linux/", "");
        let kilobytes = files
            .iter()
            .map(|(.., content)| content.len().div_ceil(1024))
            .sum::<usize>();
        let fields = format!(
            "Package: {name}\nVersion: {version}\nArchitecture: {architecture}\nMaintainer: the publisher of {url}\n\
         Installed-Size: {kilobytes}\nDepends: libgcc-s1, {needs}\nSection: admin\nPriority: optional\n\
         Homepage: {url}\nDescription: {description}\n"
        );
        control.push(("control".into(), 0o644, fields.as_bytes()));

        let mut package = ar::Builder::new(File::create(
            folder.join(format!("{name}_{version}_{architecture}.deb")),
        )?);
        for (name, content) in [
            ("debian-binary", b"2.0\n".to_vec()),
            ("control.tar.gz", archive(&control)?),
            ("data.tar.gz", archive(&files)?),
        ] {
            let mut header = ar::Header::new(name.into(), content.len() as u64);
            header.set_mode(0o100644);
            package.append(&header, content.as_slice())?;
        }
        Ok(())
    }
}

/// dpkg makes no folder that the archive does not list.
fn archive(members: &[Member<'_>]) -> Result<Vec<u8>> {
    let folders: BTreeSet<_> = members
        .iter()
        .flat_map(|(path, ..)| Path::new(path).ancestors().skip(1))
        .collect();
    let folders = folders.into_iter().filter(|it| !it.as_os_str().is_empty());
    let folders = folders.map(|folder| (folder, tar::EntryType::Directory, 0o755, [].as_slice()));
    let files = members
        .iter()
        .map(|(path, mode, content)| (Path::new(path), tar::EntryType::Regular, *mode, *content));
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (path, kind, mode, content) in folders.chain(files) {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, content)?;
    }
    Ok(archive.into_inner()?.finish()?)
}
