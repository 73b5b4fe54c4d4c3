//! The programs, away from the checkout.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use fairlead_tests::{Finally, Ports, binary, eventually, quickstart, repository, run};
use tokio::process::Command;

use super::binaries;

/// With nothing of the checkout's in its environment or its working folder.
async fn runs_the_quickstart(program: &Path, home: &Path, file: &Path) {
    let ports = Ports::claim();
    let command = |words: &[&str]| {
        let mut command = Command::new(program);
        command.args(words).current_dir(home).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home);
        command.env("XDG_STATE_HOME", home).env("FAIRLEAD_DEV_PORT", ports.first.to_string());
        command
    };
    let _down = Finally::run(command(&["dev", "down", "--wipe"]).as_std());
    let fairlead = async |words: &[&str]| run(&mut command(words), "").await;
    fairlead(&["dev", "up"]).await.ok();
    quickstart::pass(file.to_str().unwrap(), &fairlead).await;
    eventually("doctor finds nothing", async || fairlead(&["doctor"]).await.result()).await;
}

#[tokio::test]
#[ignore = "needs strip, and time"]
async fn the_release_archive_runs_the_quickstart() {
    let home = tempfile::tempdir().unwrap();
    let archive = run(Command::new(repository("scripts/dist")).arg(binaries()).arg(home.path()), "").await.ok();
    let unpack = r#"sha256sum --check "$0.sha256" && tar -xzf "$0""#;
    run(Command::new("sh").args(["-c", unpack, archive.trim()]).current_dir(&home), "").await.ok();
    let folder = Path::new(archive.trim().strip_suffix(".tar.gz").unwrap());
    runs_the_quickstart(&folder.join("fairlead"), home.path(), &folder.join("examples/quickstart.yaml")).await;
}

/// It installs the last commit. A copy of the dependencies that are built already spares most of the build.
#[tokio::test]
#[ignore = "needs git, and time"]
async fn cargo_install_from_git_runs_the_quickstart() {
    let home = tempfile::tempdir().unwrap();
    let install = r#"
        mkdir -p target/debug
        tar -C "$0" --exclude='*fairlead*' --exclude='e2e-*' -c deps build .fingerprint | tar -C target/debug -x
        git clone --quiet --bare "$1" fairlead.git
        CARGO_INCREMENTAL=0 cargo install --locked --git "file://$PWD/fairlead.git" fairlead-cli \
            --debug --root . --target-dir target
        rm -rf fairlead.git target"#;
    run(Command::new("sh").args(["-ec", install]).arg(binaries()).arg(repository("")).current_dir(&home), "")
        .await
        .ok();
    let file = home.path().join("quickstart.yaml");
    fs::copy(repository("examples/quickstart.yaml"), &file).unwrap();
    runs_the_quickstart(&home.path().join("bin/fairlead"), home.path(), &file).await;
}

#[tokio::test]
async fn secrets_are_private_and_never_replaced_unasked() {
    let folder = tempfile::tempdir().unwrap();
    let secrets = async |words: &[&str]| {
        run(Command::new(binary("fairlead")).arg("secrets").arg(folder.path()).args(words), "").await
    };
    let read = || ["operator.token", "ca.crt"].map(|name| fs::read(folder.path().join(name)).unwrap());

    secrets(&["--host", "fairlead.example.org", "--host", "2001:db8::1"]).await.ok();
    let first = read();
    assert!(fs::read_dir(&folder).unwrap().all(|it| it.unwrap().metadata().unwrap().permissions().mode() & 0o77 == 0));
    assert!(secrets(&["--host", "other.example.org"]).await.stderr.contains("--new-certificate"));
    assert!(secrets(&["--host", "example.org:7443", "--new-certificate"]).await.failed().contains("port"));
    assert_eq!(read(), first);
    secrets(&["--new-certificate"]).await.ok();
    assert!(read()[0] == first[0] && read()[1] != first[1]);
}
