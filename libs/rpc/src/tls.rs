//! TLS settings, read again whenever their files change.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::Context;
use rustls::client::WantsClientCert;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig};

use crate::secrets::{SERVICE_NAME, Secrets};

/// Who may connect to a server.
#[derive(Clone, Copy)]
pub enum Clients {
    /// Tokens decide.
    Anyone,
    /// Holders of a certificate from the installation's CA.
    Services,
}

/// A value that is built from files, and follows them.
pub struct Reloading<T> {
    files: Vec<PathBuf>,
    build: Box<dyn Fn() -> anyhow::Result<T> + Send + Sync>,
    built: Mutex<(Vec<Option<SystemTime>>, Arc<T>)>,
}

impl<T> Reloading<T> {
    pub fn new(
        files: Vec<PathBuf>,
        build: impl Fn() -> anyhow::Result<T> + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let built = Mutex::new((modified(&files), Arc::new(build()?)));
        Ok(Self { files, build: Box::new(build), built })
    }

    /// While the files are broken, as they may be halfway through a renewal, the last good value stays.
    pub fn current(&self) -> Arc<T> {
        let times = modified(&self.files);
        let mut built = self.built.lock().expect("building does not panic");
        if built.0 != times {
            built.0 = times;
            match (self.build)() {
                Ok(value) => built.1 = Arc::new(value),
                Err(error) => tracing::warn!("keeping the settings in use: {error:#}"),
            }
        }
        built.1.clone()
    }
}

fn modified(files: &[PathBuf]) -> Vec<Option<SystemTime>> {
    files.iter().map(|file| file.metadata().and_then(|metadata| metadata.modified()).ok()).collect()
}

pub(crate) fn server(secrets: &Secrets, clients: Clients) -> anyhow::Result<Reloading<ServerConfig>> {
    let secrets = secrets.clone();
    Reloading::new(secrets.tls_files(), move || {
        let builder = ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
        let builder = match clients {
            Clients::Anyone => builder.with_no_client_auth(),
            Clients::Services => {
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots(&read(&secrets.ca())?)?.into(), crypto())
                        .build()?;
                builder.with_client_cert_verifier(verifier)
            }
        };
        let (chain, key) = identity(&secrets)?;
        let mut config = builder.with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config)
    })
}

/// The client's side of TLS.
pub struct Dialer {
    pub(crate) config: Reloading<ClientConfig>,
    /// None expects the dialled host in the certificate.
    pub(crate) server_name: Option<ServerName<'static>>,
}

impl Dialer {
    /// For the gateway's clients, who show no certificate.
    pub fn trusting(ca_pem: Vec<u8>, server_name: Option<&str>) -> anyhow::Result<Self> {
        let build = move || Ok(http2(client(&ca_pem)?.with_no_client_auth()));
        let server_name = server_name.map(|name| ServerName::try_from(name.to_owned())).transpose()?;
        Ok(Self { config: Reloading::new(Vec::new(), build)?, server_name })
    }

    pub fn service(secrets: &Secrets) -> anyhow::Result<Self> {
        let secrets = secrets.clone();
        let config = Reloading::new(secrets.tls_files(), move || {
            let (chain, key) = identity(&secrets)?;
            let builder = client(&read(&secrets.ca())?)?;
            Ok(http2(builder.with_client_auth_cert(chain, key)?))
        })?;
        Ok(Self { config, server_name: Some(SERVICE_NAME.try_into()?) })
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but every dependency builds on it")]
fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn client(ca_pem: &[u8]) -> anyhow::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let builder = ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots(ca_pem)?))
}

fn http2(mut config: ClientConfig) -> ClientConfig {
    config.alpn_protocols = vec![b"h2".to_vec()];
    config
}

fn roots(pem: &[u8]) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        roots.add(certificate?)?;
    }
    anyhow::ensure!(!roots.is_empty(), "the CA file holds no PEM certificate");
    Ok(roots)
}

fn identity(secrets: &Secrets) -> anyhow::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let chain = CertificateDer::pem_slice_iter(&read(&secrets.certificate())?).collect::<Result<_, _>>()?;
    Ok((chain, PrivateKeyDer::from_pem_slice(&read(&secrets.key())?)?))
}

fn read(file: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}
