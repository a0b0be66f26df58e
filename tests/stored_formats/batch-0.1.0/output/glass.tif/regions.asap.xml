<?xml version='1.0' encoding='utf-8'?>
<ASAP_Annotations>
	<Annotations />
	<AnnotationGroups />
</ASAP_Annotations>