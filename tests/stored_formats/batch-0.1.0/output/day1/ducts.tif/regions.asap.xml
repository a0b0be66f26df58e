<?xml version='1.0' encoding='utf-8'?>
<ASAP_Annotations>
	<Annotations>
		<Annotation Name="Region 1 (DCIS score=0.109288; Invasive score=0.0540699; Area mm2=0.012696; Rank=1)" Type="Polygon" PartOfGroup="DCIS" Color="#D55E00">
			<Coordinates>
				<Coordinate Order="0" X="378.0" Y="298.0" />
				<Coordinate Order="1" X="354.0" Y="290.0" />
				<Coordinate Order="2" X="294.0" Y="290.0" />
				<Coordinate Order="3" X="250.0" Y="314.0" />
				<Coordinate Order="4" X="222.0" Y="314.0" />
				<Coordinate Order="5" X="194.0" Y="330.0" />
				<Coordinate Order="6" X="162.0" Y="398.0" />
				<Coordinate Order="7" X="170.0" Y="414.0" />
				<Coordinate Order="8" X="170.0" Y="458.0" />
				<Coordinate Order="9" X="202.0" Y="518.0" />
				<Coordinate Order="10" X="230.0" Y="542.0" />
				<Coordinate Order="11" X="266.0" Y="542.0" />
				<Coordinate Order="12" X="290.0" Y="550.0" />
				<Coordinate Order="13" X="334.0" Y="526.0" />
				<Coordinate Order="14" X="390.0" Y="474.0" />
				<Coordinate Order="15" X="390.0" Y="454.0" />
				<Coordinate Order="16" X="430.0" Y="386.0" />
				<Coordinate Order="17" X="430.0" Y="358.0" />
				<Coordinate Order="18" X="414.0" Y="330.0" />
			</Coordinates>
		</Annotation>
	</Annotations>
	<AnnotationGroups>
		<Group Name="DCIS" PartOfGroup="None" Color="#D55E00">
			<Attributes />
		</Group>
	</AnnotationGroups>
</ASAP_Annotations>