{{- /* The shim gets an editor's token of its own, and never sees the operator's. */}}
{{- if and .Values.kube.enabled .Values.services.enabled (not .Values.kube.credentialsSecret) }}
{{- $it := list $ "setup" }}
{{- $secret := include "fairlead.name" (list $ "kube") }}
{{- $project := .Values.kube.project }}
# The Job fills it.
apiVersion: v1
kind: Secret
metadata: {{- include "fairlead.metadata" (list $ "kube") | nindent 2 }}
---
{{ include "fairlead.account" $it }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "fairlead.metadata" $it | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $secret }}], verbs: [patch]}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot change, so other values make another.
  name: {{ include "fairlead.name" $it }}-{{ list .Chart.Version .Values | toJson | sha256sum | trunc 8 }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "fairlead.labels" $it | nindent 4 }}
spec:
  backoffLimit: 20
  template:
    metadata:
      labels: {{- include "fairlead.labels" $it | nindent 8 }}
    spec:
      {{- include "fairlead.pod" $it | nindent 6 }}
      restartPolicy: OnFailure
      serviceAccountName: {{ include "fairlead.name" $it }}
      containers:
        - {{- include "fairlead.container" $it | nindent 10 }}
          command: [sh, -ec]
          args:
            - |
              until printf %s "$PROJECT" | fairlead apply -f -; do sleep 2; done
              test -z "$SHIM_TOKEN" || exit 0
              token=`fairlead token rotate "$TOKEN_NAME" 2>/dev/null || fairlead token create "$TOKEN_NAME" --role editor`
              cd /var/run/secrets/kubernetes.io/serviceaccount
              case $KUBERNETES_SERVICE_HOST in *:*) KUBERNETES_SERVICE_HOST="[$KUBERNETES_SERVICE_HOST]" ;; esac
              printf '{"stringData": {"token": "%s"}}' "$token" |
                curl --fail --silent --show-error --output /dev/null --cacert ca.crt --oauth2-bearer "`cat token`" \
                  --request PATCH --header 'Content-Type: application/merge-patch+json' --data @- \
                  "https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT/api/v1/namespaces/`cat namespace`/secrets/$TOKEN_NAME"
          env:
            - {name: FAIRLEAD_ADDRESS, value: {{ include "fairlead.address" (list $ "gateway") | quote }}}
            - {name: FAIRLEAD_SERVER_NAME, value: fairlead.internal}
            - {name: FAIRLEAD_CA, value: /etc/fairlead/ca.crt}
            - {name: FAIRLEAD_TOKEN_FILE, value: /etc/fairlead/operator.token}
            - {name: FAIRLEAD_PROJECT, value: {{ quote $project.name }}}
            - {name: TOKEN_NAME, value: {{ $secret }}}
            - name: PROJECT
              value: {{ dict "apiVersion" "fairlead.dev/v1" "kind" "Project" "metadata" (dict "name" $project.name) "spec" $project.spec | toJson | quote }}
            - name: SHIM_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: token, optional: true}
            {{- include "fairlead.apiServer" $ | indent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/fairlead, readOnly: true}
      volumes:
        - name: secrets
          secret:
            secretName: {{ quote .Values.services.secret }}
            defaultMode: 0440
            items: [{key: ca.crt, path: ca.crt}, {key: operator.token, path: operator.token}]
{{- end }}
