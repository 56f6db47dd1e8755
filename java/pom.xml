<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <groupId>org.pumice</groupId>
  <artifactId>pumice</artifactId>
  <version>0.1.0</version>
  <name>Pumice</name>
  <description>Runs ONNX, PyTorch and JAX models on any GPU, and on the CPU.</description>

  <properties>
    <!-- A folder for each platform, with its two libraries. CMake makes this one with -DPUMICE_BUILD_JAVA=ON. -->
    <pumice.natives>${project.basedir}/../build/java/native</pumice.natives>
    <!-- The licences of the libraries inside those, if they are to be passed on. -->
    <pumice.licenses>${project.basedir}/../build/java/licenses</pumice.licenses>
    <pumice.target>${project.basedir}/target</pumice.target>

    <!-- For the tests: the command, the devices to run on, and how many JVMs exit with work in flight on each. -->
    <pumice.command>${project.basedir}/../build/bin/pumice</pumice.command>
    <pumice.devices>cpu</pumice.devices>
    <pumice.exits>5</pumice.exits>

    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <project.build.outputTimestamp>1980-01-02T00:00:00Z</project.build.outputTimestamp>
    <surefire.version>2.22.2</surefire.version>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>5.10.2</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <directory>${pumice.target}</directory>
    <resources>
      <resource>
        <directory>${pumice.natives}</directory>
        <targetPath>org/pumice/native</targetPath>
      </resource>
      <resource>
        <directory>${project.basedir}/..</directory>
        <includes>
          <include>LICENSE</include>
        </includes>
        <targetPath>META-INF/licenses</targetPath>
      </resource>
      <resource>
        <directory>${pumice.licenses}</directory>
        <targetPath>META-INF/licenses</targetPath>
      </resource>
    </resources>
    <plugins>
      <plugin>
        <artifactId>maven-resources-plugin</artifactId>
        <version>3.3.1</version>
      </plugin>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.13.0</version>
        <configuration>
          <compilerArgs>
            <arg>-Xlint:all</arg>
            <arg>-Werror</arg>
          </compilerArgs>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <version>${surefire.version}</version>
        <configuration>
          <trimStackTrace>false</trimStackTrace>
          <systemPropertyVariables>
            <pumice.command>${pumice.command}</pumice.command>
            <pumice.devices>${pumice.devices}</pumice.devices>
            <pumice.exits>${pumice.exits}</pumice.exits>
            <pumice.root>${project.basedir}/..</pumice.root>
            <pumice.version>${project.version}</pumice.version>
            <junit.jupiter.execution.timeout.default>10 m</junit.jupiter.execution.timeout.default>
          </systemPropertyVariables>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-jar-plugin</artifactId>
        <version>3.3.0</version>
        <configuration>
          <archive>
            <addMavenDescriptor>false</addMavenDescriptor>
            <manifestEntries>
              <Automatic-Module-Name>org.pumice</Automatic-Module-Name>
              <Implementation-Version>${project.version}</Implementation-Version>
            </manifestEntries>
          </archive>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-javadoc-plugin</artifactId>
        <version>3.10.1</version>
        <configuration>
          <failOnWarnings>true</failOnWarnings>
          <detectOfflineLinks>false</detectOfflineLinks>
        </configuration>
        <executions>
          <execution>
            <goals>
              <goal>jar</goal>
            </goals>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
