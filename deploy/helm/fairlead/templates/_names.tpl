{{/* Templates that concern one component take (list $ COMPONENT). */}}

{{- define "fairlead.name" -}}
{{- $release := (first .).Release.Name -}}
{{- ternary $release (print $release "-fairlead") (contains "fairlead" $release) | trunc 40 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "fairlead.release" -}}
app.kubernetes.io/name: fairlead
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fairlead.labels" -}}
{{ include "fairlead.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fairlead.metadata" -}}
name: {{ include "fairlead.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "fairlead.labels" . | nindent 2 }}
{{- end }}

{{/* Each component has ports of its own, since on the nodes' network they meet. */}}
{{- define "fairlead.port" -}}
{{ get (dict "gateway" 7443 "ipam" 7444 "lbm" 7445 "firewall" 7446 "kube" 7447) . }}
{{- end }}

{{- define "fairlead.adminPort" -}}
{{ add (include "fairlead.port" .) 5 }}
{{- end }}

{{/* Not empty for a component that Nodes wait for to get their podCIDRs. */}}
{{- define "fairlead.beforePodNetwork" -}}
{{- $kube := (first .).Values.kube }}
{{- if and $kube.enabled $kube.allocateNodeCidrs (has (last .) (list "gateway" "ipam" "kube" "setup")) }}yes{{ end }}
{{- end }}

{{/* The cluster's DNS needs the pod network. The variables that the kubelet sets do not. */}}
{{- define "fairlead.address" -}}
{{- $root := first . }}
{{- $name := include "fairlead.name" . }}
{{- $port := ternary $root.Values.gateway.port (include "fairlead.port" (last .)) (eq (last .) "gateway") }}
{{- if include "fairlead.beforePodNetwork" (list $root "kube") -}}
$({{ $name | upper | replace "-" "_" }}_PORT_{{ $port }}_TCP_ADDR):{{ $port }}
{{- else -}}
{{ $name }}:{{ $port }}
{{- end }}
{{- end }}
