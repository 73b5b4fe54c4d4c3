//! The folder that makes processes one installation. It outlives the database.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rand::distr::{Alphanumeric, SampleString};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};

/// Every service's certificate has this name, whatever address it is dialled at.
pub const SERVICE_NAME: &str = "fairlead.internal";

#[derive(Clone, Debug)]
pub struct Secrets(PathBuf);

impl From<&str> for Secrets {
    fn from(folder: &str) -> Self {
        Self::at(folder)
    }
}

impl Secrets {
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn ca(&self) -> PathBuf {
        self.0.join("ca.crt")
    }

    pub fn certificate(&self) -> PathBuf {
        self.0.join("tls.crt")
    }

    pub fn key(&self) -> PathBuf {
        self.0.join("tls.key")
    }

    pub(crate) fn tls_files(&self) -> Vec<PathBuf> {
        vec![self.ca(), self.certificate(), self.key()]
    }

    pub fn ca_pem(&self) -> anyhow::Result<String> {
        self.read("ca.crt")
    }

    /// Marks what this installation makes in a cloud. Not secret.
    pub fn installation(&self) -> anyhow::Result<String> {
        self.read("installation")
    }

    /// Agents' enrolment tokens are derived from it.
    pub fn enrolment_key(&self) -> anyhow::Result<String> {
        self.read("enrolment.key")
    }

    /// The one token that needs no database.
    pub fn operator_token(&self) -> anyhow::Result<String> {
        self.read("operator.token")
    }

    fn read(&self, name: &str) -> anyhow::Result<String> {
        let file = self.0.join(name);
        let text = fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        anyhow::ensure!(!text.trim().is_empty(), "{} is empty", file.display());
        Ok(text.trim().to_owned())
    }

    /// Writes whatever is missing. `hosts` are the gateway's names and addresses, besides loopback.
    pub fn generate(&self, hosts: &[String]) -> anyhow::Result<()> {
        fs::create_dir_all(&self.0).with_context(|| format!("cannot create {}", self.0.display()))?;
        let words = [
            ("installation", random_word(12).to_lowercase()),
            ("enrolment.key", random_word(43)),
            ("operator.token", format!("flo_{}", random_word(43))),
        ];
        for (name, word) in words.iter().filter(|(name, _)| !self.0.join(name).exists()) {
            write_private(&self.0.join(name), word)?;
        }
        if !self.ca().exists() {
            self.generate_certificates(hosts)?;
        }
        Ok(())
    }

    /// The CA's key is not kept: it signs one certificate, and so can never sign another.
    fn generate_certificates(&self, hosts: &[String]) -> anyhow::Result<()> {
        let mut ca = CertificateParams::default();
        ca.distinguished_name.push(DnType::CommonName, "Fairlead CA");
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        let ca = CertifiedIssuer::self_signed(ca, generate_key()?)?;

        let loopback = [SERVICE_NAME, "localhost", "127.0.0.1", "::1"].map(str::to_owned);
        let mut service = CertificateParams::new([&loopback, hosts].concat())?;
        service.distinguished_name.push(DnType::CommonName, SERVICE_NAME);
        service.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        service.use_authority_key_identifier_extension = true;
        let key = generate_key()?;

        write_private(&self.certificate(), service.signed_by(&key, &ca)?.pem())?;
        write_private(&self.key(), key.serialize_pem())?;
        write_private(&self.ca(), ca.pem())
    }
}

/// As strong as the handshake's key exchange. P-384, the library's default, makes each handshake many times dearer.
fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// Letters and digits from the system's secure generator: 5.95 bits each.
pub fn random_word(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}

/// Replaces a file whole, so that a crash leaves the old or the new, readable by its owner alone.
pub fn write_private(file: &Path, content: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let draft = file.with_added_extension("new");
    let write = || {
        let mut out = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        out.write_all(content.as_ref())?;
        out.sync_all()?;
        fs::rename(&draft, file)
    };
    write().with_context(|| format!("cannot write {}", file.display()))
}
