//! `fairlead dev`.

use fairlead_tests::Stack;

#[tokio::test]
async fn up_starts_only_what_is_missing() {
    let stack = Stack::builder().replicas(2).start().await;
    let gateway = stack.pid("gateway");
    stack.kill("postgres");
    stack.kill("ipam-2");
    stack.up().await;
    assert_eq!(stack.pid("gateway"), gateway);
    assert_ne!(stack.pid("ipam-2"), stack.pid("postgres"));
    stack.assert_clean().await;
}
